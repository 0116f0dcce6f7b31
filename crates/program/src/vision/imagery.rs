//! What a segment says of its rows besides their tokens: their input, their place, and the keys that they see.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The default is plain text, and costs nothing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Imagery {
    /// In ascending order, and inside the segment.
    pub given: Vec<GivenRows>,
    pub places: Places,
    /// Runs of positions, in ascending order, whose rows see all of their run in [two-way](crate::Attend::is_two_way)
    /// attention. A run starts and ends inside the segment, unless a tower's earlier pass has stored its keys.
    pub two_way: Vec<Range<usize>>,
}

/// The input of some consecutive rows; see [`VisionOp::Given`](super::VisionOp::Given).
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GivenRows {
    pub positions: Range<usize>,
    /// Row-major.
    #[serde(with = "shared")]
    pub numbers: Arc<Vec<f32>>,
}

/// The three coordinates of each position, by which a [`Rotary`](crate::Rotary) with axes turns.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Places {
    /// Each is the position.
    #[default]
    Text,
    /// Text with these pictures in it, in ascending order. A picture at the place `p` gives its row in line `y` and
    /// column `x` the coordinates `[p, p + y, p + x]`. Text has three equal ones, and goes on after the largest.
    Among(#[serde(with = "shared")] Arc<Vec<PlacedPicture>>),
    /// A tower's patches have `[0, y, x]`. They come block by block, and both blocks and their patches in reading order.
    Patches { block_side: usize, blocks_across: usize },
}

/// A picture's rows in a stream, which are in reading order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacedPicture {
    start: usize,
    lines: usize,
    columns: usize,
    place: usize,
}

impl Imagery {
    /// The row at `position`, if it is given.
    pub fn given_row(&self, position: usize) -> Option<&[f32]> {
        let later = self.given.partition_point(|run| run.positions.end <= position);
        let run = self.given.get(later).filter(|run| run.positions.contains(&position))?;
        Some(&run.numbers[(position - run.positions.start) * run.width()..][..run.width()])
    }

    /// The run that `position` is in, if its row sees later keys in two-way attention.
    pub fn two_way_run(&self, position: usize) -> Option<&Range<usize>> {
        let later = self.two_way.partition_point(|run| run.end <= position);
        self.two_way.get(later).filter(|run| run.contains(&position))
    }

    /// The first position after `position` whose key it does not see in two-way attention.
    pub fn end_of_two_way_sight(&self, position: usize) -> usize {
        self.two_way_run(position).map_or(position + 1, |run| run.end)
    }
}

impl GivenRows {
    pub fn width(&self) -> usize {
        self.numbers.len() / self.positions.len()
    }

    /// Those of the rows that are at `positions`, if any are. All of them are not copied.
    pub fn within(&self, positions: &Range<usize>) -> Option<Self> {
        let kept = self.positions.start.max(positions.start)..self.positions.end.min(positions.end);
        if kept.is_empty() || kept == self.positions {
            return (!kept.is_empty()).then(|| self.clone());
        }
        let numbers = &self.numbers[(kept.start - self.positions.start) * self.width()..][..kept.len() * self.width()];
        Some(Self { positions: kept, numbers: Arc::new(numbers.to_vec()) })
    }
}

impl Places {
    /// From each picture's first position and its lines and columns of rows, in ascending order.
    pub fn among(pictures: impl IntoIterator<Item = (usize, [usize; 2])>) -> Self {
        let mut placed: Vec<PlacedPicture> = Vec::new();
        for (start, [lines, columns]) in pictures {
            let place = placed.last().map_or(start, |last| last.place_after(start));
            placed.push(PlacedPicture { start, lines, columns, place });
        }
        if placed.is_empty() { Self::Text } else { Self::Among(placed.into()) }
    }

    pub fn at(&self, position: usize) -> [usize; 3] {
        match self {
            Self::Text => [position; 3],
            Self::Among(pictures) => match pictures[..pictures.partition_point(|it| it.start <= position)].last() {
                None => [position; 3],
                Some(picture) if position >= picture.positions().end => [picture.place_after(position); 3],
                Some(&PlacedPicture { start, columns, place, .. }) => {
                    [place, place + (position - start) / columns, place + (position - start) % columns]
                }
            },
            &Self::Patches { block_side, blocks_across } => {
                let (block, within) = (position / block_side.pow(2), position % block_side.pow(2));
                let (line, column) = (block / blocks_across, block % blocks_across);
                [0, line * block_side + within / block_side, column * block_side + within % block_side]
            }
        }
    }

    pub(crate) fn is_valid(&self) -> bool {
        !matches!(self, Self::Patches { block_side: 0, .. } | Self::Patches { blocks_across: 0, .. })
    }
}

impl PlacedPicture {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.lines * self.columns
    }

    /// Of the text at `position`, with no picture between.
    fn place_after(&self, position: usize) -> usize {
        self.place + self.lines.max(self.columns) + (position - self.positions().end)
    }
}

/// Steps go to other ranks' processes, which each get a copy.
mod shared {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<T: Serialize, S: Serializer>(value: &Arc<T>, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(value, serializer)
    }

    pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<T>, D::Error> {
        T::deserialize(deserializer).map(Arc::new)
    }
}

#[cfg(test)]
mod tests {
    use super::Places;

    #[test]
    fn text_goes_on_after_the_largest_coordinate_of_a_picture() {
        let places = Places::among([(2, [2, 3]), (9, [2, 1])]);
        let all: Vec<_> = (1..12).map(|position| places.at(position)).collect();
        let first = [[2, 2, 2], [2, 2, 3], [2, 2, 4], [2, 3, 2], [2, 3, 3], [2, 3, 4]];
        assert_eq!(all, [&[[1; 3]][..], &first, &[[5; 3], [6, 6, 6], [6, 7, 6], [8; 3]]].concat());
    }

    #[test]
    fn patches_come_block_by_block() {
        let places = Places::Patches { block_side: 2, blocks_across: 2 };
        assert_eq!(
            [0, 1, 2, 3, 4, 11].map(|at| places.at(at)),
            [[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1], [0, 0, 2], [0, 3, 1]]
        );
    }
}
