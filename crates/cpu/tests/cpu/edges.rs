//! Edges that belong to this back end's own representations.

use verbatim_contract::{Rig, random_tokens};
use verbatim_cpu::{Cpu, Isa};
use verbatim_program::{
    Backend, Builder, Error, FloatType, Format, Grouped, Levels, Limits, Matrix, MatrixSource, Pools, Program, Rows,
    Scales,
};

use crate::{cpu, vector_sets};

const COLUMNS: usize = 128;
const LIMITS: Limits = Limits { rows: 2, picks: 2, segments: 1, tentative: 0, context: 64 };

/// Token 0 is 127 in every column, and token 1 is -127.
fn product(weight: Matrix) -> Program {
    let inputs = [[127.0; COLUMNS], [-127.0; COLUMNS]].concat();
    let mut builder = Builder::new();
    let embedded = builder.embed(Matrix::from_values("inputs", [2, COLUMNS], FloatType::F32, &inputs).unwrap());
    let logits = builder.linear(embedded, weight, None);
    builder.finish(logits).unwrap()
}

/// Runs a matrix of two rows on every instruction set.
fn outputs(format: Format, rows: &Rows) -> impl Iterator<Item = (Isa, Vec<f32>)> {
    let program = product(Matrix::from_rows("weight", [2, COLUMNS], format, rows.clone()).unwrap());
    let run = move |isa| Rig::load(&cpu(1, isa), &program, LIMITS, 0).unwrap().solo(0, &[0, 1], &[2]).unwrap().concat();
    Isa::available().into_iter().map(move |isa| (isa, run(isa)))
}

fn filled(format: Format, bytes: [u8; 2]) -> Rows {
    let groups = 2 * format.groups(COLUMNS);
    Rows {
        codes: bytes.map(|byte| vec![byte; format.code_bytes(COLUMNS)]).concat(),
        scales: vec![1.0; groups],
        biases: vec![0.0; if format.has_biases() { groups } else { 0 }],
        row_scales: vec![1.0; if format.has_row_scales() { 2 } else { 0 }],
        units: vec![1.0; 2 * format.units(COLUMNS)],
    }
}

#[test]
fn the_largest_products_do_not_overflow_short_sums() {
    let affine =
        |bits| (Format::Affine { bits, group: 64, scale_type: FloatType::Bf16 }, [0xff, 0], [(1 << bits) - 1, 0]);
    let cases = Format::AFFINE_BITS.map(affine).into_iter().chain([(Format::Nvfp4, [0x77, 0xff], [6, -6])]);
    let grouped = |bits, group, levels| {
        let format = Grouped { bits, group, levels, scales: Scales::Multiples { run: 64, shift: 0 } };
        (Format::Grouped(format), [0xff, 0], [u8::MAX >> (8 - bits), 0].map(|code| format.level(code)))
    };
    let steps = |step: i32, from: i32| Levels::Table(std::array::from_fn(|code| (from + step * code as i32) as i8));
    let layouts = [(2, 16), (3, 16), (6, 16), (4, 32), (5, 32), (8, 32)].into_iter();
    let integers =
        layouts.flat_map(|(bits, group)| [Levels::Biased, Levels::Centred].map(|it| grouped(bits, group, it)));
    let tables = [grouped(4, 32, steps(2, -15)), grouped(4, 32, steps(17, -128)), grouped(3, 16, steps(36, -128))];
    for (format, bytes, weights) in cases.chain(integers).chain(tables) {
        let [first, second] = weights.map(|weight| (weight * 127 * COLUMNS as i32) as f32);
        for (isa, got) in outputs(format, &filled(format, bytes)) {
            assert_eq!(got, [first, second, -first, -second], "{format} on {isa}");
        }
    }
}

/// On AVX2, steps of 5, 24 and 25 rows are the lowest tall tile, the highest, and two. Long panels are taken in pieces.
#[test]
fn tall_tiles_give_the_bits_of_one_row() {
    const SHAPE: [usize; 2] = [40, 12_416];
    let numbers = |seed, count| random_tokens(seed, count, 255).into_iter().map(|n| (n as f32 - 127.0) / 64.0);
    // Token 0 and the first output are the largest that there are, which fills the short sums.
    let inputs: Vec<f32> = std::iter::repeat_n(2.0, SHAPE[1]).chain(numbers(1, 7 * SHAPE[1])).collect();
    let table = Matrix::from_values("inputs", [8, SHAPE[1]], FloatType::F32, &inputs).unwrap();
    let tokens: Vec<u32> = (0..54).map(|row| row % 8).collect();
    let (f16, f32) = (FloatType::F16, FloatType::F32);
    for (bits, group, scale_type) in
        [(2, 32, f32), (3, 128, f16), (4, 64, FloatType::Bf16), (5, 32, f16), (6, 128, f32)]
    {
        let format = Format::Affine { bits, group, scale_type };
        let (row_bytes, groups) = (format.code_bytes(SHAPE[1]), SHAPE[0] * format.groups(SHAPE[1]));
        let mut codes: Vec<u8> = random_tokens(2, SHAPE[0] * row_bytes, 256).iter().map(|&byte| byte as u8).collect();
        codes[..row_bytes].fill(0xff);
        let [scales, biases] = [3, 4].map(|seed| numbers(seed, groups).collect());
        let weight = Matrix::from_rows("weight", SHAPE, format, Rows { codes, scales, biases, ..Rows::default() });
        let mut builder = Builder::new();
        let embedded = builder.embed(table.clone());
        let logits = builder.linear(embedded, weight.unwrap(), None);
        let program = builder.finish(logits).unwrap();
        for isa in vector_sets() {
            let mut rig = Rig::for_one_stream(&cpu(1, isa), &program, [25, 25], tokens.len()).unwrap();
            assert!(
                rig.solo(0, &tokens, &[5, 24, 25]).unwrap() == rig.solo(0, &tokens, &[1]).unwrap(),
                "{format} on {isa}"
            );
        }
    }
}

#[test]
fn an_e4m3_nan_spoils_its_own_output_only() {
    for format in [Format::Fp8, Format::Fp8Block, Format::Nvfp4] {
        let mut rows = filled(format, [0x22; 2]);
        if format == Format::Nvfp4 {
            rows.scales[3] = f32::NAN;
        } else {
            rows.codes[3] = 0xff;
        }
        for (isa, got) in outputs(format, &rows) {
            assert!(got[0].is_nan() && got[1].is_finite(), "{format} on {isa}: {got:?}");
        }
    }
}

#[test]
fn a_failed_read_fails_the_load() {
    struct Broken;
    impl MatrixSource for Broken {
        fn append(&self, _: std::ops::Range<usize>, _: &mut Rows) -> verbatim_program::Result<()> {
            Ok(())
        }
    }
    let program = product(Matrix::new("broken", [99, COLUMNS], Format::Fp8, Broken).unwrap());
    let failure = Cpu::new(Some(3), None).unwrap().load(&program, &LIMITS, &Pools::default(), &|_| {}).err();
    assert!(matches!(failure, Some(Error::Read { name, .. }) if name == "broken"));
}

/// Several tiles take long panels a part at a time, and a lone row takes them whole.
#[test]
fn cutting_long_panels_changes_no_bit() {
    const LONG: usize = 91 * 128;
    let affine = |bits, group| Format::Affine { bits, group, scale_type: FloatType::Bf16 };
    let (mxfp4, tokens) = (Format::Grouped(Grouped::MXFP4), random_tokens(3, 9, 9));
    let floats =
        |seed, count| random_tokens(seed, count, 99).into_iter().map(|n| n as f32 / 32.0 - 1.5).collect::<Vec<_>>();
    for format in
        [Format::Float(FloatType::Bf16), affine(4, 128), affine(8, 32), Format::Nvfp4, Format::Fp8Block, mxfp4]
    {
        let groups = 18 * format.groups(LONG);
        let rows = Rows {
            codes: random_tokens(4, 18 * format.code_bytes(LONG), 64).into_iter().map(|code| code as u8).collect(),
            scales: floats(5, groups),
            biases: floats(6, if format.has_biases() { groups } else { 0 }),
            row_scales: floats(7, if format.has_row_scales() { 18 } else { 0 }),
            units: floats(5, 18 * format.units(LONG)),
        };
        let mut builder = Builder::new();
        let embedded =
            builder.embed(Matrix::from_values("inputs", [9, LONG], FloatType::F32, &floats(8, 9 * LONG)).unwrap());
        let logits = builder.linear(embedded, Matrix::from_rows("weight", [18, LONG], format, rows).unwrap(), None);
        let program = builder.finish(logits).unwrap();
        for isa in Isa::available() {
            let mut rig = Rig::for_one_stream(&cpu(2, isa), &program, [9, 9], 64).unwrap();
            assert!(rig.solo(0, &tokens, &[9]).unwrap() == rig.solo(0, &tokens, &[1]).unwrap(), "{format} on {isa}");
        }
    }
}
