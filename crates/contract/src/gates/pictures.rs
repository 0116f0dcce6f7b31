//! Pictures, in a tower and among a stream's rows: right by the reference, and the same wherever steps are cut.

use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{
    Backend, Encoding, GivenRows, Imagery, Limits, Node, Op, PAGE_TOKENS, Patches, Pixels, Places, PositionTable,
    Program, Result,
};

use super::accuracy::{off_reference, outside, require_tight_bounds};
use crate::compare::{Closeness, same_bits};
use crate::operands::{Random, random_tokens};
use crate::reference::{encode, interpret_with};
use crate::report::Checked;
use crate::rig::{Logits, Rig};
use crate::subjects::Subject;
use crate::trial::{ROWS, Trial};

/// The first position, the lines and the columns of each of a stream's pictures. Two of them touch, and they cross the
/// edges of pages and of a span.
const PICTURES: [(usize, [usize; 2]); 4] = [(3, [2, 5]), (13, [9, 8]), (100, [1, 1]), (190, [7, 12])];
/// Of a tower's two pictures, in patches, before they are cut down to whole blocks. The first passes two spans.
const TOWER_GRIDS: [[usize; 2]; 2] = [[18, 30], [12, 6]];
const STEP_ROWS: [usize; 4] = [1, 7, 64, 129];

pub fn right_at_any_cut(trial: &mut Trial) -> Checked {
    let (subject, program) = (trial.subject, trial.program);
    let widest = rows(&mut trial.rig, subject, program, ROWS)?;
    if let Some(patches) = subject.patches {
        let mut wanted = Vec::new();
        for (size, rgb) in tower_pictures(patches) {
            wanted.extend(encode(program, trial.rounding, patches, pixels(size, &rgb))?);
        }
        Closeness::OF_A_TOWER
            .require(widest.iter().zip(&wanted).map(|(got, wanted)| off_reference(got, wanted)).collect())?;
    } else {
        let (tokens, imagery) = stream(subject, program);
        let wanted = interpret_with(program, trial.rounding, &tokens, imagery)?;
        require_tight_bounds(&wanted)?;
        outside(&Vec::from_iter(0..tokens.len()), &widest, &wanted, |bound| bound)?;
    }
    // A tower has many passes, and one row a step adds nothing to seven.
    for step_rows in STEP_ROWS.into_iter().skip(usize::from(subject.patches.is_some())) {
        let narrower = rows(&mut trial.rig, subject, program, step_rows)?;
        same_bits(0, &narrower, &widest, || format!("in steps of {step_rows} rows, against {ROWS}"))?;
    }
    Ok(())
}

/// The outputs of a subject's rows with pictures, on a rig of its own.
pub fn rows_on(backend: &dyn Backend, subject: &Subject, program: &Program, step_rows: usize) -> Result<Logits> {
    let limits = Limits { rows: ROWS, picks: ROWS, segments: 2, tentative: 0, context: subject.length };
    let mut rig = Rig::load(backend, program, limits, 2 * subject.length.div_ceil(PAGE_TOKENS))?;
    rows(&mut rig, subject, program, step_rows.min(ROWS))
}

fn rows(rig: &mut Rig, subject: &Subject, program: &Program, step_rows: usize) -> Result<Logits> {
    let Some(patches) = subject.patches else { return rows_of_stream(rig, subject, program, step_rows) };
    let (mut rows, width) = (Logits::new(), program.passes().last().map_or(0, Program::vocabulary));
    for (size, rgb) in tower_pictures(patches) {
        let mut encoding = Encoding::new(program, patches, pixels(size, &rgb))?;
        // Narrow steps are also taken one at a time.
        let numbers = loop {
            if let Some(numbers) =
                encoding.advance(&mut *rig.executor, pixels(size, &rgb), step_rows, || step_rows > 64)?
            {
                break numbers;
            }
        };
        rows.extend(numbers.chunks(width).map(<[f32]>::to_vec));
    }
    Ok(rows)
}

/// Steps that have room begin with a row of plain text, so that no row's index is its position.
fn rows_of_stream(rig: &mut Rig, subject: &Subject, program: &Program, step_rows: usize) -> Result<Logits> {
    let (tokens, whole) = stream(subject, program);
    let (mut own, mut plain, mut logits) = (rig.open(0), rig.open(0), Logits::new());
    while own.position < tokens.len() {
        let positions = own.position..whole.end_of_two_way_sight(tokens.len().min(own.position + step_rows) - 1);
        let mut segment = rig.segment(&mut own, &tokens[positions.clone()], positions.len());
        segment.imagery = part_of(&whole, &positions);
        let company = (positions.len() < ROWS).then(|| rig.segment(&mut plain, &[2], 0));
        logits.extend(rig.run(company.into_iter().chain([segment]).collect())?);
    }
    [own, plain].into_iter().for_each(|stream| rig.close(stream));
    Ok(logits)
}

fn part_of(whole: &Imagery, positions: &Range<usize>) -> Imagery {
    Imagery {
        given: whole.given.iter().filter_map(|run| run.within(positions)).collect(),
        places: whole.places.clone(),
        two_way: whole.two_way.iter().filter(|run| positions.contains(&run.start)).cloned().collect(),
    }
}

fn stream(subject: &Subject, program: &Program) -> (Vec<u32>, Imagery) {
    let (mut random, width) = (Random::new(3), program.given_width().expect("a subject with pictures is given rows"));
    let runs = PICTURES.map(|(start, [lines, columns])| start..start + lines * columns);
    let given = runs.iter().map(|run| GivenRows {
        positions: run.clone(),
        numbers: Arc::new((0..run.len() * width).map(|_| random.bell()).collect()),
    });
    let is_two_way = |node: &Node| matches!(&node.op, Op::Attend(attend) if attend.is_two_way);
    let two_way = if program.nodes().iter().any(is_two_way) { runs.to_vec() } else { Vec::new() };
    let imagery = Imagery { given: given.collect(), places: Places::among(PICTURES), two_way };
    (random_tokens(4, subject.length, subject.clean_tokens), imagery)
}

/// Each one's height and width in pixels, and its bytes.
fn tower_pictures(patches: Patches) -> [([usize; 2], Vec<u8>); 2] {
    let mut random = Random::new(5);
    TOWER_GRIDS.map(|grid| {
        let grid = if let PositionTable::Exact { side } = patches.positions { [side; 2] } else { grid };
        let [height, width] = grid.map(|count| count / patches.block_side * patches.block_pixels());
        ([height, width], (0..3 * height * width).map(|_| random.word() as u8).collect())
    })
}

fn pixels([height, width]: [usize; 2], rgb: &[u8]) -> Pixels<'_> {
    Pixels { width, height, rgb }
}
