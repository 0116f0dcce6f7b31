//! A tower under construction: the passes that every one has, and the blocks that several share.

use std::ops::{Deref, DerefMut};

use verbatim_checkpoint::{Config, Result, Role};
use verbatim_program::{
    Activation, Attend, Builder, CacheId, FloatType, Matrix, Patches, PositionTable, Program, Tower, Value,
};

use crate::blocks::{MAX_HEAD_WIDTH, Net};
use crate::digest::Declared;

const CHANNELS: usize = 3;
const MAX_PATCH_SIDE: usize = 64;
const MAX_BLOCK_SIDE: usize = 8;

/// The sizes of a tower's attention.
#[derive(Debug, Clone, Copy)]
pub(super) struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub scale: f32,
}

impl Heads {
    /// The usual ones: `count` that share out `hidden` columns.
    pub fn sharing(config: &Config, hidden: usize, count_key: &str, usual_count: usize) -> Result<Self> {
        let count = config.size_or(count_key, usual_count)?;
        if !hidden.is_multiple_of(count) || hidden / count > MAX_HEAD_WIDTH {
            return Err(config.wrong(count_key, format!("but must share out {hidden} columns")));
        }
        Ok(Self {
            queries: count,
            keys: count,
            width: hidden / count,
            scale: ((hidden / count) as f64).sqrt().recip() as f32,
        })
    }
}

/// Reads the side of a patch from `vision`, and that of a block from the key of `holder`, which has a usual value.
pub(super) fn patches(
    vision: &Config,
    (holder, key, usual): (&Config, &str, usize),
    positions: PositionTable,
) -> Result<Patches> {
    let side = vision.bounded_or("patch_size", 16, MAX_PATCH_SIDE)?;
    Ok(Patches { side, block_side: holder.bounded_or(key, usual, MAX_BLOCK_SIDE)?, positions })
}

/// Its methods that end a pass are called in the order that [`Tower`] gives. Otherwise it is a [`Net`].
pub(super) struct TowerNet<'a> {
    net: Net<'a>,
    passes: Vec<Program>,
    patches: Patches,
    heads: Heads,
    cache: CacheId,
    /// Of a patch's row.
    pub width: usize,
}

impl<'a> Deref for TowerNet<'a> {
    type Target = Net<'a>;

    fn deref(&self) -> &Net<'a> {
        &self.net
    }
}

impl DerefMut for TowerNet<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.net
    }
}

impl<'a> TowerNet<'a> {
    pub fn new(mut net: Net<'a>, width: usize, patches: Patches, heads: Heads, epsilon: f32) -> Self {
        let cache;
        (net.ops, cache) = Builder::for_tower(width, [heads.keys, heads.width]);
        net.epsilon = epsilon;
        let sizes = [patches.side, patches.block_side, heads.queries, heads.keys, heads.width];
        net.declared.sizes("tower", "patches and heads", &sizes);
        net.declared.numbers("tower", "scale and epsilon", &[heads.scale, epsilon]);
        Self { net, passes: Vec::new(), patches, heads, cache, width }
    }

    /// The first two passes: `embed` takes a patch's pixels, and then its rows of `positions` are added.
    pub fn embed_patches(
        &mut self,
        positions: Matrix,
        embed: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<()> {
        let pixels = self.net.ops.given(self.patches.numbers());
        let h = embed(self, pixels)?;
        self.end_pass_with(h)?;

        let ops = &mut self.net.ops;
        let (h, row, weight) = (ops.recall(), ops.embed(positions), ops.given(1));
        let term = ops.mul(row, weight);
        let h = ops.add(h, term);
        self.end_pass_with(h)
    }

    /// The first of a layer's two passes. `project` makes the keys and the values of the layer's input.
    pub fn store_keys(&mut self, project: impl FnOnce(&mut Self, Value) -> Result<[Value; 2]>) -> Result<()> {
        let h = self.net.ops.recall();
        let [key, value] = project(self, h)?;
        self.net.ops.keep(self.cache, key, Some(value));
        self.passes.push(self.net.ops.end_pass()?);
        Ok(())
    }

    /// The second. `layer` makes the layer's output from its input, and may [`attend`](Self::attend).
    pub fn update(&mut self, layer: impl FnOnce(&mut Self, Value) -> Result<Value>) -> Result<()> {
        let h = self.net.ops.recall();
        let h = layer(self, h)?;
        self.end_pass_with(h)
    }

    /// Over the stored keys of all patches.
    pub fn attend(&mut self, query: Value) -> Value {
        self.net.ops.attend_as(Attend { is_two_way: true, ..Attend::new(query, self.cache, self.heads.scale) })
    }

    fn end_pass_with(&mut self, h: Value) -> Result<()> {
        self.net.ops.stash(h);
        self.passes.push(self.net.ops.end_pass()?);
        Ok(())
    }

    /// In the last pass, the rows of a block's patches side by side.
    pub fn joined_block(&mut self) -> Value {
        let block = self.patches.block_side.pow(2);
        self.net.ops.recall_of_block(block, 0..block)
    }

    /// In the last pass, their mean.
    pub fn mean_of_block(&mut self) -> Value {
        let (block, ops) = (self.patches.block_side.pow(2), &mut self.net.ops);
        let mut sum = ops.recall_of_block(block, 0..1);
        for patch in 1..block {
            let row = ops.recall_of_block(block, patch..patch + 1);
            sum = ops.add(sum, row);
        }
        ops.scale(sum, (block as f32).recip())
    }

    /// Ends the last pass, whose last op gives the picture's rows.
    pub fn finish(mut self, most_rows: usize, stand_in: Option<u32>) -> Result<(Tower, Declared)> {
        self.passes.push(self.net.ops.end_pass()?);
        let program = Program::of_passes(self.passes)?;
        Ok((Tower { program, patches: self.patches, most_rows, is_two_way: false, stand_in }, self.net.declared))
    }

    /// A tower's matrices keep the format that they are stored in.
    pub fn matrix(&mut self, module: &str, shape: [usize; 2]) -> Result<Matrix> {
        self.net.weights.matrix(module, shape, Role::Delicate)
    }

    /// A linear map with a bias.
    pub fn biased(&mut self, module: &str, input: Value, outputs: usize) -> Result<Value> {
        let (weight, bias) = (self.matrix(module, [outputs, self.ops.width(input)])?, self.bias(module, outputs)?);
        Ok(self.ops.linear(input, weight, Some(bias)))
    }

    /// `h + outward(gelu(inward(layer_norm(h))))`, from those three modules.
    pub fn feed_forward(&mut self, [norm, inward, outward]: [String; 3], h: Value, hidden: usize) -> Result<Value> {
        let x = self.layer_norm(&norm, h)?;
        let x = self.biased(&inward, x, hidden)?;
        let x = self.ops.activate(x, Activation::GeluTanh);
        let y = self.biased(&outward, x, self.width)?;
        Ok(self.ops.add(h, y))
    }

    /// The RMS norm of what is left without the mean, plus a bias.
    pub fn layer_norm(&mut self, module: &str, input: Value) -> Result<Value> {
        let width = self.width;
        let sum = self.ops.group_sum(input, width);
        let less_mean = self.ops.scale(sum, -(width as f32).recip());
        let centred = self.ops.add(input, less_mean);
        let (normed, bias) = (self.norm(module, centred)?, self.bias(module, width)?);
        Ok(self.ops.shift(normed, bias))
    }

    /// A convolution that takes each patch once, in each of `frames` if it has that axis. A picture is all of its frames.
    pub fn convolve_patches(&mut self, module: &str, pixels: Value, frames: Option<usize>) -> Result<Value> {
        let (name, width, side) = (format!("{module}.weight"), self.width, self.patches.side);
        let (count, area) = (frames.unwrap_or(1), side * side);
        let mut shape: Vec<usize> = [width, CHANNELS].into_iter().chain(frames).chain([side, side]).collect();
        // MLX keeps the channels last.
        let has_channels_last = self.weights.stored_shape(&name).is_some_and(|stored| stored != shape);
        if has_channels_last {
            shape[1..].rotate_left(1);
        }
        let size = ((CHANNELS * count * area) as f32 / 3.0).sqrt().recip();
        let weights = self.weights.vector(&name, &shape, -size..size)?;
        let is_bf16 = weights.iter().all(|&weight| FloatType::Bf16.round(weight) == weight);
        let mut bias = Some(self.bias(module, width)?);
        let mut sum = None;
        for frame in 0..count {
            let index = |column: usize| match (column / CHANNELS, column % CHANNELS) {
                (pixel, channel) if has_channels_last => (frame * area + pixel) * CHANNELS + channel,
                (pixel, channel) => (channel * count + frame) * area + pixel,
            };
            let rows = weights.chunks(CHANNELS * count * area);
            let values: Vec<f32> = rows.flat_map(|row| (0..CHANNELS * area).map(|column| row[index(column)])).collect();
            let float = if is_bf16 { FloatType::Bf16 } else { FloatType::F32 };
            let matrix = Matrix::from_values(module, [width, CHANNELS * area], float, &values)?;
            let product = self.ops.linear(pixels, matrix, bias.take());
            sum = Some(sum.map_or(product, |sum| self.ops.add(sum, product)));
        }
        Ok(sum.expect("there is a frame"))
    }
}
