//! A tiny model whose bits are recorded. Probes show that single operations are right; this shows that a device's compiler
//! keeps them so in real kernels.

use std::sync::Arc;

use sha2::{Digest, Sha256};
use verbatim_contract::{Rig, random_tokens};
use verbatim_program::{
    Activation, Backend, Builder, FloatType, Format, Matrix, Program, Result, Rotary, Rows, Sampler, Step, Vector,
};

/// What [`hash`] gives on the arithmetic's twin.
pub const RECORDED: &str = "a7c66a33cdf1e7863c44d8b9";

const WIDTH: usize = 64;
const VOCABULARY: usize = 96;
/// One step for each kernel of products. The last ones are past attention's first span.
const STEP_ROWS: [usize; 5] = [128, 128, 7, 3, 1];

fn numbers(seed: u64, count: usize) -> Vector {
    random_tokens(seed, count, 255).into_iter().map(|number| (number as f32 - 127.0) / 512.0).collect()
}

fn quantised(seed: u64, outputs: usize) -> Result<Matrix> {
    let format = Format::Affine { bits: 4, group: WIDTH, scale_type: FloatType::Bf16 };
    let codes =
        random_tokens(seed, outputs * format.code_bytes(WIDTH), 256).into_iter().map(|byte| byte as u8).collect();
    let biases = numbers(seed, outputs).to_vec();
    let rows = Rows { codes, scales: biases.iter().map(|bias| -bias / 8.0).collect(), biases, ..Rows::default() };
    Matrix::from_rows("witness", [outputs, WIDTH], format, rows)
}

pub fn program() -> Result<Program> {
    let (mut builder, table) = (Builder::new(), quantised(1, VOCABULARY)?);
    let embedded = builder.embed(table.clone());
    let normed = builder.norm(embedded, WIDTH, 1e-5, Some(numbers(2, WIDTH)));
    let (key, value) =
        (builder.linear(normed, quantised(3, WIDTH)?, None), builder.linear(normed, quantised(4, WIDTH)?, None));
    let frequencies = (0..16).map(|pair| 1.0 / (1 << pair) as f32).collect();
    let turned = builder.rope(key, Arc::new(Rotary::new(32, frequencies)));
    let (attended, _) = builder.attend([value, turned, key], 32, None, 40.0);
    let floats = Matrix::from_values("witness", [WIDTH, WIDTH], FloatType::Bf16, &numbers(5, WIDTH * WIDTH))?;
    let projected = builder.linear(attended, floats, None);
    let gate = builder.activate(projected, Activation::Silu);
    let hidden = builder.add(gate, embedded);
    let logits = builder.linear(hidden, table, None);
    builder.finish(logits)
}

/// Of all the logits, sampled picks and logprobs of one stream.
pub fn hash(backend: &dyn Backend) -> Result<String> {
    let mut rig = Rig::for_one_stream(backend, &program()?, [STEP_ROWS[0]; 2], STEP_ROWS.iter().sum())?;
    let (mut stream, mut hash) = (rig.open(0), Sha256::new());
    for (seed, rows) in (0..).zip(STEP_ROWS) {
        let mut segment = rig.segment(&mut stream, &random_tokens(seed, rows, VOCABULARY), rows);
        segment
            .picks
            .iter_mut()
            .for_each(|pick| pick.sampler = Sampler { temperature: 0.3, top_p: 0.8, seed, ..Sampler::GREEDY });
        let step = Step { transfers: Vec::new(), segments: vec![segment] };
        rig.executor.submit(&step)?;
        let (outcomes, logits) = rig.collect(&step)?;
        hash.update(bytemuck::cast_slice(&logits.concat()));
        outcomes
            .iter()
            .flatten()
            .for_each(|picked| hash.update(bytemuck::cast_slice(&[picked.token, picked.logprob.to_bits()])));
    }
    Ok(const_hex::encode(&hash.finalize()[..12]))
}
