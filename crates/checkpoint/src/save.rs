//! Writes the weights that a model used as an MLX checkpoint.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use serde_json::{Map, Value, json};
use verbatim_program::{FloatType, Format, Matrix, Progress, Rows};

use crate::checkpoint::Used;
use crate::error::At;
use crate::files::{CONFIG, is_companion};
use crate::gguf::BlockType;
use crate::names::{self, Nesting};
use crate::safetensors::{Entry, Tensor, VERSION, VERSION_KEY, float_name};
use crate::staging::Staging;
use crate::weight_files::{INDEX, SINGLE};
use crate::{Checkpoint, Error, Quantization, Result};

/// A new file is begun once one holds this much.
const SHARD_BYTES: u64 = 5 << 30;
/// Weights in one thread's share of work, or bytes if they are only copied.
const JOB_WEIGHTS: usize = 1 << 21;

impl Checkpoint {
    /// Writes the weights handed out so far, quantised, to the folder `out`, with the config, tokenizer and licence,
    /// and any [carried](Self::carry) tensors.
    /// `out` must not exist, or be empty, and holds a model only once that is complete.
    /// `progress` is told of each matrix's stored bytes as they are written, and setting `stop` gives up.
    pub fn save(&self, out: &Path, progress: Progress, stop: &AtomicBool) -> Result<()> {
        let settings = self.quantization.as_ref().ok_or_else(|| Error::Quantization("no width was given".into()))?;
        let staging = Staging::new(out)?;
        let staged = staging.folder();
        self.write_weights(&staged, progress, stop)?;
        self.copy_companions(&staged)?;
        write_json(&staged.join(CONFIG), &self.saved_config(settings))?;
        staging.finish()
    }

    fn write_weights(&self, folder: &Path, progress: Progress, stop: &AtomicBool) -> Result<()> {
        let mut shards = vec![Plan::default()];
        for used in &self.used {
            with_room(&mut shards).add(used, self.saved_nesting())?;
        }
        for (name, tensor) in self.stored.iter().flat_map(|stored| &stored.shards.tensors) {
            let name = names::plain(name);
            if self.carried.iter().any(|pattern| names::matches(pattern, &name)) {
                with_room(&mut shards).add_copy(name, tensor)?;
            }
        }
        let mut weight_map = Map::new();
        for (index, shard) in shards.iter().enumerate() {
            let name = match shards.len() {
                1 => SINGLE.to_owned(),
                count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            shard.write(&folder.join(&name), progress, stop)?;
            weight_map.extend(shard.header.keys().map(|tensor| (tensor.clone(), json!(name))));
        }
        let total: u64 = shards.iter().map(|shard| shard.bytes).sum();
        write_json(&folder.join(INDEX), &json!({"metadata": {"total_size": total}, "weight_map": weight_map}))
    }

    fn copy_companions(&self, folder: &Path) -> Result<()> {
        let is_wanted = |name: &&String| {
            (is_companion(name) && *name != "hf_quant_config.json")
                || ["LICENSE", "NOTICE"].iter().any(|n| name.starts_with(n))
        };
        for name in self.files.names().iter().filter(is_wanted) {
            let to = folder.join(name);
            fs::create_dir_all(to.parent().unwrap_or(folder)).at(&to)?;
            fs::write(&to, self.files.bytes(name)?).at(&to)?;
        }
        Ok(())
    }

    fn saved_config(&self, settings: &Quantization) -> Value {
        let describe = |bits, group| json!({"group_size": group, "bits": bits, "mode": "affine"});
        let mut quantization = describe(settings.bits, settings.group);
        for used in &self.used {
            let Used::Matrices { module, members, .. } = used else { continue };
            quantization[self.saved_nesting().stored(module)] = match members[0].format() {
                Format::Affine { bits, group, .. } if (bits, group) == (settings.bits, settings.group) => continue,
                Format::Affine { bits, group, .. } => describe(bits, group),
                _ => json!(false),
            };
        }
        let mut entries = self.config.entries().clone();
        // It names a weight file of the source.
        entries.shift_remove("transformers_weights");
        let mut config = Value::Object(entries);
        config["quantization"] = quantization.clone();
        config["quantization_config"] = quantization;
        config
    }
}

/// The last file, which is a new one if that was full.
fn with_room<'a, 'b>(shards: &'b mut Vec<Plan<'a>>) -> &'b mut Plan<'a> {
    if shards.last().is_none_or(|shard| shard.bytes >= SHARD_BYTES) {
        shards.push(Plan::default());
    }
    let last = shards.len() - 1;
    &mut shards[last]
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    fs::write(path, format!("{value:#}\n")).at(path)
}

/// One file's header, and the work of filling it. Every size is known beforehand, so threads write in any order.
#[derive(Default)]
struct Plan<'a> {
    header: Map<String, Value>,
    bytes: u64,
    jobs: Vec<Job<'a>>,
}

/// Offsets count from the end of the header.
enum Job<'a> {
    Floats {
        values: &'a [f32],
        float: FloatType,
        offset: u64,
    },
    Integers {
        values: &'a [i64],
        offset: u64,
    },
    /// Some of a stored tensor's bytes, as they are.
    Copy {
        tensor: &'a Tensor,
        bytes: Range<usize>,
        offset: u64,
    },
    /// The offsets are of the first row's codes, scales and biases.
    Rows {
        matrix: &'a Matrix,
        rows: Range<usize>,
        offsets: [u64; 3],
    },
}

impl<'a> Plan<'a> {
    fn add(&mut self, used: &'a Used, nesting: Nesting) -> Result<()> {
        match used {
            Used::Vector { name, shape, float, values } => {
                let offset = self.reserve(nesting.stored(name), float_name(*float), shape.clone(), float.bytes());
                self.jobs.push(Job::Floats { values, float: *float, offset });
                Ok(())
            }
            Used::Integers { name, values } => {
                let offset = self.reserve(nesting.stored(name), "I64", vec![values.len()], size_of::<i64>());
                self.jobs.push(Job::Integers { values, offset });
                Ok(())
            }
            Used::Matrices { module, stacked, members } => {
                self.add_matrices(&nesting.stored(module), *stacked, members)
            }
        }
    }

    fn add_matrices(&mut self, module: &str, stacked: bool, members: &'a [Matrix]) -> Result<()> {
        let (rows, columns, format) = (members[0].rows(), members[0].columns(), members[0].format());
        let shape = |last: usize| stacked.then_some(members.len()).into_iter().chain([rows, last]).collect();
        let (code_bytes, groups) = (format.code_bytes(columns), format.groups(columns));
        let weight = format!("{module}.weight");
        let (starts, group_bytes) = match format {
            Format::Float(float) => ([self.reserve(weight, float_name(float), shape(columns), float.bytes()), 0, 0], 0),
            Format::Affine { scale_type: float, .. } => {
                let codes = self.reserve(weight, "U32", shape(code_bytes / 4), 4);
                let [scales, biases] = ["scales", "biases"].map(|part| {
                    self.reserve(format!("{module}.{part}"), float_name(float), shape(groups), float.bytes())
                });
                ([codes, scales, biases], groups * float.bytes())
            }
            _ => return Err(Error::AlreadyQuantized),
        };
        let batch = JOB_WEIGHTS.div_ceil(columns);
        for (member, matrix) in members.iter().enumerate() {
            for first in (0..rows).step_by(batch) {
                let offset =
                    |part: usize, row_bytes: usize| starts[part] + ((member * rows + first) * row_bytes) as u64;
                let offsets = [offset(0, code_bytes), offset(1, group_bytes), offset(2, group_bytes)];
                self.jobs.push(Job::Rows { matrix, rows: first..rows.min(first + batch), offsets });
            }
        }
        Ok(())
    }

    fn add_copy(&mut self, name: String, tensor: &'a Tensor) -> Result<()> {
        if BlockType::of(tensor).is_some() {
            return Err(tensor.wrong_type("BF16, F16 or F32, since a safetensors file cannot hold GGUF's blocks"));
        }
        let start = self.reserve_bytes(name, &tensor.dtype, tensor.shape.clone(), tensor.bytes);
        for first in (0..tensor.bytes).step_by(JOB_WEIGHTS) {
            let bytes = first..tensor.bytes.min(first + JOB_WEIGHTS);
            self.jobs.push(Job::Copy { tensor, bytes, offset: start + first as u64 });
        }
        Ok(())
    }

    fn reserve(&mut self, name: String, dtype: &str, shape: Vec<usize>, element_bytes: usize) -> u64 {
        let bytes = shape.iter().product::<usize>() * element_bytes;
        self.reserve_bytes(name, dtype, shape, bytes)
    }

    fn reserve_bytes(&mut self, name: String, dtype: &str, shape: Vec<usize>, bytes: usize) -> u64 {
        let start = self.bytes;
        self.bytes += bytes as u64;
        self.header.insert(name, json!(Entry { dtype: dtype.to_owned(), shape, data_offsets: [start, self.bytes] }));
        start
    }

    fn write(&self, path: &Path, progress: Progress, stop: &AtomicBool) -> Result<()> {
        let mut header = Value::Object(self.header.clone());
        header["__metadata__"] = json!({"format": "mlx", VERSION_KEY: VERSION});
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let file = File::create(path).at(path)?;
        file.write_all_at(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat(), 0).at(path)?;
        let put = |bytes: &[u8], offset: u64| file.write_all_at(bytes, 8 + header.len() as u64 + offset).at(path);
        self.jobs.par_iter().try_for_each_init(Rows::default, |read, job| match job {
            _ if stop.load(Ordering::Relaxed) => Err(Error::Stopped),
            Job::Floats { values, float, offset } => put(&narrowed(values, *float), *offset),
            Job::Integers { values, offset } => put(bytemuck::cast_slice(values), *offset),
            Job::Copy { tensor, bytes, offset } => put(&tensor.read(bytes.clone())?, *offset),
            Job::Rows { matrix, rows, offsets } => {
                matrix.read(rows.clone(), read)?;
                put(&read.codes, offsets[0])?;
                if let Format::Affine { scale_type, .. } = matrix.format() {
                    put(&narrowed(&read.scales, scale_type), offsets[1])?;
                    put(&narrowed(&read.biases, scale_type), offsets[2])?;
                }
                progress(rows.len() * matrix.format().stored_bytes(matrix.columns()));
                Ok(())
            }
        })
    }
}

fn narrowed(values: &[f32], float: FloatType) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(values.len() * float.bytes());
    values.iter().for_each(|&value| float.append(value, &mut bytes));
    bytes
}
