//! A program that turns pixels into rows, and the steps that take one picture through it.

use std::ops::Range;
use std::sync::Arc;

use super::{GivenRows, Imagery, Places};
use crate::{
    Error, Executor, Limits, PAGE_TOKENS, PageTable, Pools, Program, Result, STEPS_IN_FLIGHT, Segment, Step, Token,
};

const CHANNELS: usize = 3;
/// Of a step of the first pass, so that its pixels stay in the host's caches on their way to the device.
const MOST_PIXEL_ROWS: usize = 256;
/// The most host memory that is kept from one picture for the next: enough for a screenshot of 1920 by 1080.
const MOST_KEPT_BYTES: usize = 64 << 20;

/// Its passes come in this order.
///
/// 1. The first is given each patch's pixels, as `(y, x, channel)`, with each byte `v` as `2 * v / 255 - 1`.
/// 2. The second runs once for each term of the [`PositionTable`]. A row's token is a row of that table, and it is given
///    that row's weight.
/// 3. Any others run once, over the patches, except that
/// 4. the last has a row for each block. Its output is the picture's rows.
#[derive(Debug, Clone)]
pub struct Tower {
    pub program: Program,
    pub patches: Patches,
    /// Of one picture. It sizes memory, and changes no bit.
    pub most_rows: usize,
    /// Whether the language model has two-way attention, so that all of a picture's rows must be in one segment.
    pub is_two_way: bool,
    /// The token of a picture's rows in the language model, if that is not the placeholder.
    pub stand_in: Option<u32>,
}

/// How a picture is cut into square patches, and those are grouped into square blocks, which each become one row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Patches {
    /// In pixels.
    pub side: usize,
    /// In patches.
    pub block_side: usize,
    pub positions: PositionTable,
}

/// A patch's position embedding is a weighted sum of rows of one table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PositionTable {
    /// A row for each patch of a picture that has exactly `side` by `side`, in reading order.
    Exact { side: usize },
    /// Such a table, stretched bilinearly over any picture, corner to corner.
    Stretched { side: usize },
    /// A row for each of `length` columns, and then one for each of as many lines.
    ByAxis { length: usize },
}

/// A picture at its final size, as bytes of red, green and blue in reading order.
#[derive(Debug, Clone, Copy)]
pub struct Pixels<'a> {
    pub width: usize,
    pub height: usize,
    pub rgb: &'a [u8],
}

impl Patches {
    /// The pixels along one side of a block.
    pub fn block_pixels(&self) -> usize {
        self.side * self.block_side
    }

    /// The width of the rows that the first pass is given.
    pub fn numbers(&self) -> usize {
        CHANNELS * self.side * self.side
    }

    /// The lines and the columns of a picture's blocks, or why it cannot be cut.
    pub fn blocks_of(&self, Pixels { width, height, rgb }: Pixels) -> std::result::Result<[usize; 2], String> {
        let unit = self.block_pixels();
        let has_all_bytes = width.checked_mul(height).and_then(|area| area.checked_mul(CHANNELS)) == Some(rgb.len());
        if !has_all_bytes || rgb.is_empty() || !width.is_multiple_of(unit) || !height.is_multiple_of(unit) {
            return Err(format!("{width} by {height} pixels in {} bytes are not whole squares of {unit}", rgb.len()));
        }
        match self.positions {
            PositionTable::Exact { side } if [width, height] != [side * self.side; 2] => {
                Err(format!("it is {width} by {height} pixels, and the model takes squares of {}", side * self.side))
            }
            PositionTable::ByAxis { length } if width.max(height) > length * self.side => {
                Err(format!("it is {width} by {height} pixels, and the model takes sides up to {}", length * self.side))
            }
            _ => Ok([height / unit, width / unit]),
        }
    }
}

impl PositionTable {
    pub fn rows(self) -> usize {
        match self {
            Self::Exact { side } | Self::Stretched { side } => side * side,
            Self::ByAxis { length } => 2 * length,
        }
    }

    fn terms(self) -> usize {
        match self {
            Self::Exact { .. } => 1,
            Self::ByAxis { .. } => 2,
            Self::Stretched { .. } => 4,
        }
    }

    /// The table's row and its weight, in one term for the patch at `[y, x]` of `[lines, columns]`.
    fn term(self, term: usize, [y, x]: [usize; 2], [lines, columns]: [usize; 2]) -> (usize, f32) {
        match self {
            Self::Exact { side } => (y * side + x, 1.0),
            Self::ByAxis { length } => ([x, length + y][term], 1.0),
            Self::Stretched { side } => {
                let neighbour = |index: usize, count: usize, is_upper: bool| {
                    let (stretched, steps) = (index * (side - 1), (count - 1).max(1));
                    let (lower, share) = (stretched / steps, (stretched % steps) as f32 / steps as f32);
                    if is_upper { ((lower + 1).min(side - 1), share) } else { (lower, 1.0 - share) }
                };
                let ((line, of_line), (column, of_column)) =
                    (neighbour(y, lines, term / 2 == 1), neighbour(x, columns, term % 2 == 1));
                (line * side + column, of_line * of_column)
            }
        }
    }
}

impl Tower {
    /// What to load it with, for steps of up to `step_rows` rows and pictures that fit a stream of `context` tokens.
    pub fn sizes(&self, step_rows: usize, context: usize) -> (Limits, Pools) {
        let patches = self.most_rows.min(context) * self.patches.block_side.pow(2);
        let limits = Limits { rows: step_rows.min(patches), picks: 0, segments: 1, tentative: 0, context: patches };
        (limits, Pools { pages: vec![patches.div_ceil(PAGE_TOKENS)], slots: 0 })
    }

    /// Tells a segment of the language model about its stream's pictures. `pictures` has all the rows of each one that
    /// the segment touches, and may have others.
    pub fn illustrate<'a>(
        &self,
        segment: &mut Segment,
        places: &Places,
        pictures: impl IntoIterator<Item = &'a GivenRows>,
    ) {
        segment.imagery.places = places.clone();
        for picture in pictures {
            let Some(given) = picture.within(&segment.positions()) else { continue };
            if let Some(token) = self.stand_in {
                segment.tokens[given.positions.start - segment.start..][..given.positions.len()]
                    .fill(Token::Known(token));
            }
            segment.imagery.two_way.extend(self.is_two_way.then(|| picture.positions.clone()));
            segment.imagery.given.push(given);
        }
    }
}

/// One picture on its way through a tower. It overwrites the executor's sheet and pages, so only one can be.
#[derive(Debug)]
pub struct Encoding {
    patches: Patches,
    /// The lines and the columns of blocks.
    blocks: [usize; 2],
    /// For each time that a pass runs, in order: its index, and the term of the position table that it adds.
    rounds: Vec<(usize, Option<usize>)>,
    round: usize,
    next_row: usize,
    output: Vec<f32>,
    output_width: usize,
}

impl Encoding {
    pub fn new(program: &Program, patches: Patches, pixels: Pixels) -> Result<Self> {
        let blocks = patches.blocks_of(pixels).map_err(Error::InvalidStep)?;
        let terms = (0..patches.positions.terms()).map(|term| (1, Some(term)));
        let others = (2..program.passes().count()).map(|pass| (pass, None));
        let rounds = [(0, None)].into_iter().chain(terms).chain(others).collect();
        let output_width = program.passes().last().map_or(0, Program::vocabulary);
        let output = Vec::with_capacity(blocks[0] * blocks[1] * output_width);
        Ok(Self { patches, blocks, rounds, round: 0, next_row: 0, output, output_width })
    }

    /// The same, writing its rows over `spent` ones if those have the room. That saves touching fresh memory.
    pub fn reusing(self, mut spent: Vec<f32>) -> Self {
        spent.truncate(self.output_length());
        if spent.capacity() >= self.output_length() { Self { output: spent, ..self } } else { self }
    }

    /// Whether a picture's rows are few enough to be held for [`reusing`](Self::reusing).
    pub fn is_worth_keeping(rows: &Vec<f32>) -> bool {
        rows.capacity() * size_of::<f32>() <= MOST_KEPT_BYTES
    }

    fn output_length(&self) -> usize {
        self.blocks[0] * self.blocks[1] * self.output_width
    }

    /// Runs one step of up to `step_rows` rows, and more for as long as `goes_on`. None is in flight afterwards.
    /// Once the last has run, it returns the picture's rows. `pixels` are those that it was made for.
    pub fn advance(
        &mut self,
        executor: &mut dyn Executor,
        pixels: Pixels,
        step_rows: usize,
        mut goes_on: impl FnMut() -> bool,
    ) -> Result<Option<Vec<f32>>> {
        let mut in_flight = 0;
        let rows_in = |round: usize| if round == 0 { step_rows.min(MOST_PIXEL_ROWS) } else { step_rows };
        while let Some((pass, step)) = self.next_step(pixels, rows_in(self.round)) {
            if in_flight == STEPS_IN_FLIGHT {
                executor.collect()?;
                in_flight -= 1;
            }
            executor.submit_pass(pass, &step)?;
            in_flight += 1;
            self.grow_output();
            if pass == self.rounds[self.rounds.len() - 1].0 {
                let Range { start, end } = step.segments[0].positions();
                executor.read_logits(&mut self.output[start * self.output_width..end * self.output_width])?;
            }
            if !goes_on() {
                break;
            }
        }
        (0..in_flight).try_for_each(|_| executor.collect().map(drop))?;
        Ok((self.round == self.rounds.len()).then(|| std::mem::take(&mut self.output)))
    }

    /// Fresh memory is slow to touch, which for a screenshot can take as long as a GPU's whole work. So it is touched a
    /// part at a time, while steps run.
    fn grow_output(&mut self) {
        let (whole, rounds) = (self.output_length(), self.rounds.len() - 1);
        let feeding = 1 + self.patches.positions.terms();
        let (done, all) = (self.round.min(rounds).saturating_sub(feeding), rounds.saturating_sub(feeding));
        let length = (whole * done).checked_div(all).unwrap_or(whole);
        self.output.resize(length.max(self.output.len()), 0.0);
    }

    /// The next step, after the index of its pass.
    pub fn next_step(&mut self, pixels: Pixels, step_rows: usize) -> Option<(usize, Step)> {
        let &(pass, term) = self.rounds.get(self.round)?;
        let (block_side, [lines, blocks_across]) = (self.patches.block_side, self.blocks);
        let patches = lines * blocks_across * block_side.pow(2);
        let rows = if self.round + 1 == self.rounds.len() { lines * blocks_across } else { patches };
        // Equal steps, so that the last is not a sliver.
        let step_rows = rows.div_ceil(rows.div_ceil(step_rows));
        let positions = self.next_row..rows.min(self.next_row + step_rows);
        (self.round, self.next_row) =
            if positions.end == rows { (self.round + 1, 0) } else { (self.round, positions.end) };

        let places = Places::Patches { block_side, blocks_across };
        let (table_rows, numbers) = match term {
            Some(term) => self.position_terms(term, &places, positions.clone()),
            None if pass == 0 => (vec![0; positions.len()], self.pixel_rows(pixels, &places, positions.clone())),
            None => (vec![0; positions.len()], Vec::new()),
        };
        let given =
            (!numbers.is_empty()).then(|| GivenRows { positions: positions.clone(), numbers: Arc::new(numbers) });
        let segment = Segment {
            start: positions.start,
            tokens: table_rows.into_iter().map(|row| Token::Known(row as u32)).collect(),
            pages: vec![PageTable { first: 0, pages: (0..patches.div_ceil(PAGE_TOKENS) as u32).collect() }],
            imagery: Imagery { given: Vec::from_iter(given), places, two_way: Vec::from_iter(Some(0..patches)) },
            ..Segment::default()
        };
        Some((pass, Step { transfers: Vec::new(), segments: vec![segment] }))
    }

    fn position_terms(&self, term: usize, places: &Places, positions: Range<usize>) -> (Vec<usize>, Vec<f32>) {
        let grid = self.blocks.map(|blocks| blocks * self.patches.block_side);
        let of_patch = |[_, y, x]: [usize; 3]| self.patches.positions.term(term, [y, x], grid);
        positions.map(|position| of_patch(places.at(position))).unzip()
    }

    fn pixel_rows(&self, pixels: Pixels, places: &Places, positions: Range<usize>) -> Vec<f32> {
        let side = self.patches.side;
        let mut numbers = Vec::with_capacity(positions.len() * self.patches.numbers());
        for [_, y, x] in positions.map(|position| places.at(position)) {
            for line in y * side..(y + 1) * side {
                let bytes = &pixels.rgb[CHANNELS * (line * pixels.width + x * side)..][..CHANNELS * side];
                numbers.extend(bytes.iter().copied().map(level));
            }
        }
        numbers
    }
}

/// `2 * byte / 255 - 1`, correctly rounded. A GPU waits for millions of these, and neither a division nor a table is as
/// quick as two products that become vectors. The first is exact.
#[inline]
fn level(byte: u8) -> f32 {
    const MOST: f32 = 257.0 / 65_536.0;
    const REST: f32 = 1.0 / (255.0 * 65_536.0);
    let centred = (2 * i32::from(byte) - 255) as f32;
    centred * MOST + centred * REST
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_level_is_the_rounded_quotient() {
        for byte in 0..=u8::MAX {
            assert_eq!(super::level(byte), (2.0 * f32::from(byte) - 255.0) / 255.0, "{byte}");
        }
    }
}
