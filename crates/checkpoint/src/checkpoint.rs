//! Hands out a checkpoint's weights by name, whether they are stored, quantised on the way or random.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{FloatType, Format, Matrix, Vector};

use crate::names::{self, Nesting};
use crate::scheme::Scheme;
use crate::stored::{Shape, Stored};
use crate::{Config, Error, ExpertNames, Fused, ModelFiles, Quantization, Result, quantize, random};

/// Most weights in one tensor: more than any model has, and few enough that sizes in bits cannot overflow.
const MAX_MATRIX: usize = 1 << 40;
const MAX_VECTOR: usize = 1 << 24;
const COMPARED_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LoadOptions {
    /// Quantises float weights as they are read, or gives random weights their formats.
    pub quantization: Option<Quantization>,
    /// Needs only the config. Without `quantization`, the config's own settings name the formats.
    pub random_weights: bool,
}

/// What a matrix is for, which decides whether it is quantised and how large its random weights are.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Projection,
    /// A matrix that is cheap to use and whose errors cost much, such as a router. It stays float.
    Delicate,
    /// A table of rows whose entries have about this root mean square.
    Embedding {
        rms: f32,
    },
}

/// A weight that was handed out, under the plain name that it is saved by.
#[derive(Debug)]
pub(crate) enum Used {
    /// The members of a stack, or one matrix.
    Matrices {
        module: String,
        stacked: bool,
        members: Vec<Matrix>,
    },
    Vector {
        name: String,
        shape: Vec<usize>,
        float: FloatType,
        values: Vector,
    },
    Integers {
        name: String,
        values: Arc<[i64]>,
    },
}

impl Used {
    pub fn name(&self) -> &str {
        match self {
            Self::Matrices { module: name, .. } | Self::Vector { name, .. } | Self::Integers { name, .. } => name,
        }
    }
}

/// Names are those of a text-only checkpoint (`model.layers.0.mlp.up_proj`), however the files nest them.
/// Asking twice for a matrix or a vector gives the same one.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) files: ModelFiles,
    pub(crate) config: Config,
    pub(crate) quantization: Option<Quantization>,
    /// `None` for random weights.
    pub(crate) stored: Option<Stored>,
    pub(crate) used: Vec<Used>,
    /// Indices into `used`.
    places: HashMap<String, usize>,
    scheme: Scheme,
    skipped: Vec<String>,
    /// Patterns for the tensors that are saved as they are stored.
    pub(crate) carried: Vec<String>,
    /// Every name that a matrix was known by.
    pub(crate) aliases: Vec<String>,
}

impl Checkpoint {
    /// Reads the headers of the weight files. `config` is that of `files`.
    pub fn open(files: &ModelFiles, config: Config, options: &LoadOptions) -> Result<Self> {
        options.quantization.as_ref().map(Quantization::check).transpose()?;
        let scheme = Scheme::read(files, &config)?;
        let stored = if options.random_weights { None } else { Some(Stored::new(files.shards()?, scheme.packing)) };
        Ok(Self {
            files: files.clone(),
            scheme,
            config,
            quantization: options.quantization.clone(),
            stored,
            used: Vec::new(),
            places: HashMap::new(),
            skipped: Vec::new(),
            carried: Vec::new(),
            aliases: Vec::new(),
        })
    }

    /// Whether the files hold a tensor whose name matches `pattern`, or `None` if the weights are random.
    pub fn holds(&self, pattern: &str) -> Option<bool> {
        Some(self.stored.as_ref()?.shards.tensors.keys().any(|name| names::matches(pattern, name)))
    }

    /// The shape of a tensor in the files, which tells layouts apart. Random weights have none.
    pub fn stored_shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.stored.as_ref()?.find(name)?.shape)
    }

    /// Whether the files hold weights for both `module` and `original`, and the first are not a copy of the second.
    pub fn has_own_weights(&self, module: &str, original: &str) -> Result<bool> {
        let Some(stored) = self.stored.as_ref().filter(|_| self.is_stored(module) && self.is_stored(original)) else {
            return Ok(false);
        };
        let (own, others) = (stored.parts_of(module), stored.parts_of(original));
        if !own.iter().map(|part| part.bytes).eq(others.iter().map(|part| part.bytes)) {
            return Ok(true);
        }
        for (own, other) in own.into_iter().zip(others) {
            for start in (0..own.bytes).step_by(COMPARED_BYTES) {
                let bytes = start..own.bytes.min(start + COMPARED_BYTES);
                if own.read(bytes.clone())? != other.read(bytes)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The weight of `module`, as `[outputs, inputs]`. Nothing is read yet.
    pub fn matrix(&mut self, module: &str, shape: [usize; 2], role: Role) -> Result<Matrix> {
        self.matrix_from(module, module, shape, role)
    }

    /// As [`matrix`](Self::matrix), for a module that shares its weight with `twin`. Writers keep either name.
    pub fn tied_matrix(&mut self, module: &str, twin: &str, shape: [usize; 2], role: Role) -> Result<Matrix> {
        let stored_as = if !self.is_stored(module) && self.is_stored(twin) { twin } else { module };
        self.matrix_from(stored_as, module, shape, role)
    }

    fn matrix_from(
        &mut self,
        stored_as: &str,
        module: &str,
        [rows, columns]: [usize; 2],
        role: Role,
    ) -> Result<Matrix> {
        if let Some(Used::Matrices { members, .. }) = self.earlier(module) {
            return Ok(members[0].clone());
        }
        let matrix = self.find(&[stored_as, module], Shape { stack: None, rows, columns }, role)?;
        self.keep_matrices(module, false, vec![matrix.clone()]);
        Ok(matrix)
    }

    /// The rows of `count` matrices that are stored along a leading axis, one after another.
    pub fn stack(&mut self, module: &str, count: usize, [rows, columns]: [usize; 2]) -> Result<Matrix> {
        let stack = self.find(&[module], Shape { stack: Some(count), rows, columns }, Role::Projection)?;
        if self.earlier(module).is_none() {
            let members = (0..count).map(|member| Ok(stack.select_rows(Some(member * rows..(member + 1) * rows))?));
            self.keep_matrices(module, true, members.collect::<Result<_>>()?);
        }
        Ok(stack)
    }

    /// A table that is never loaded, with at least the rows of `shape`. Random ones are padded to a multiple of `padding`.
    /// Quantising it would save no memory, so it stays float as a [`Role::Delicate`] matrix does.
    pub fn table(&mut self, module: &str, shape: [usize; 2], padding: usize) -> Result<Matrix> {
        let [rows, columns] = shape;
        let table = match &mut self.stored {
            Some(stored) => {
                let table = stored.table(module, shape)?;
                self.quantized_if_asked(table, &[module], Role::Delicate)?
            }
            None => self.find(
                &[module],
                Shape { stack: None, rows: rows.next_multiple_of(padding), columns },
                Role::Delicate,
            )?,
        };
        self.keep_matrices(module, false, vec![table.clone()]);
        Ok(table)
    }

    fn keep_matrices(&mut self, module: &str, stacked: bool, members: Vec<Matrix>) {
        self.aliases.push(module.to_owned());
        self.places.insert(module.to_owned(), self.used.len());
        self.used.push(Used::Matrices { module: module.to_owned(), stacked, members });
    }

    /// A list of integers that a checkpoint may leave out. It is then the `default`, and otherwise as long.
    pub fn integers(&mut self, name: &str, default: Vec<i64>) -> Result<Arc<[i64]>> {
        let values: Arc<[i64]> = match self.stored.as_mut().filter(|stored| stored.find(name).is_some()) {
            Some(stored) => {
                let tensor = stored.take(name)?;
                if tensor.dtype != "I64" {
                    return Err(tensor.wrong_type("I64"));
                }
                tensor.expect_shape(&[default.len()])?;
                tensor.read(0..tensor.bytes)?.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect()
            }
            None => default.into(),
        };
        self.used.push(Used::Integers { name: name.to_owned(), values: Arc::clone(&values) });
        Ok(values)
    }

    /// The stored bytes of the matrices that were handed out.
    pub fn matrix_bytes(&self) -> usize {
        let of = |used: &Used| match used {
            Used::Matrices { members, .. } => members.iter().map(Matrix::stored_bytes).sum(),
            Used::Vector { .. } | Used::Integers { .. } => 0,
        };
        self.used.iter().map(of).sum()
    }

    /// One projection of each of `count` experts.
    pub fn experts(&mut self, names: &ExpertNames, count: usize, [rows, columns]: [usize; 2]) -> Result<Vec<Matrix>> {
        let first = names.of(0);
        let whole = Fused { name: names.stacked.clone(), part: 0, parts: 1 };
        let is_stored = |fused: &&Fused| self.is_stored(&fused.name);
        let members: Result<Vec<Matrix>> = match [&whole, &names.fused].into_iter().find(is_stored) {
            Some(Fused { name, part, parts }) => {
                let shape = Shape { stack: Some(count), rows: parts * rows, columns };
                let stack = self.find(&[name, &names.stacked, &first], shape, Role::Projection)?;
                let starts = (0..count).map(|expert| (expert * parts + part) * rows);
                starts.map(|start| Ok(stack.select_rows(Some(start..start + rows))?)).collect()
            }
            None => {
                let shape = Shape { stack: None, rows, columns };
                (0..count)
                    .map(|expert| self.find(&[&names.of(expert), &names.stacked], shape, Role::Projection))
                    .collect()
            }
        };
        let members = members?;
        self.aliases.extend([first, names.stacked.clone()]);
        self.used.push(Used::Matrices { module: names.stacked.clone(), stacked: true, members: members.clone() });
        Ok(members)
    }

    /// A small tensor, flattened. Random weights are drawn from `typical`.
    pub fn vector(&mut self, name: &str, shape: &[usize], typical: Range<f32>) -> Result<Vector> {
        if let Some(Used::Vector { values, .. }) = self.earlier(name) {
            return Ok(values.clone());
        }
        let (float, values) = self.read_vector(name, shape, typical)?;
        Ok(self.keep_vector(name, shape, float, values))
    }

    /// As [`vector`](Self::vector), with its type, and without counting it among the weights.
    pub(crate) fn read_vector(
        &mut self,
        name: &str,
        shape: &[usize],
        typical: Range<f32>,
    ) -> Result<(FloatType, Vec<f32>)> {
        let length = checked_size(name, shape, MAX_VECTOR)?;
        Ok(match &mut self.stored {
            None => (self.scheme.float, random::vector(name, length, typical, self.scheme.float)),
            Some(stored) => {
                let tensor = stored.take(name)?;
                tensor.expect_shape(shape)?;
                (tensor.float()?, tensor.values()?)
            }
        })
    }

    /// Counts `values` among the weights, under the `name` that they are hashed and saved by.
    pub(crate) fn keep_vector(&mut self, name: &str, shape: &[usize], float: FloatType, values: Vec<f32>) -> Vector {
        let values = Vector::from(values);
        self.places.insert(name.to_owned(), self.used.len());
        self.used.push(Used::Vector { name: name.to_owned(), shape: shape.to_vec(), float, values: values.clone() });
        values
    }

    /// Lets the tensors that match `pattern` go unused. Patterns are as in [`Quantization::overrides`].
    pub fn skip(&mut self, pattern: impl Into<String>) {
        self.skipped.push(pattern.into());
    }

    /// Makes [`save`](Self::save) copy the tensors that match `pattern`, none of which may be handed out.
    pub fn carry(&mut self, pattern: impl Into<String>) {
        self.carried.push(pattern.into());
    }

    /// Fails if a stored tensor was neither used nor skipped, or if a width was given for a module that is not there.
    pub fn check_complete(&self) -> Result<()> {
        for (pattern, _) in self.quantization.iter().flat_map(|settings| &settings.overrides) {
            let plain = names::plain(pattern);
            if !self.aliases.iter().any(|name| names::matches(&plain, name)) {
                return Err(Error::Quantization(format!("no module matches {pattern:?}")));
            }
        }
        let is_skipped = |name: &str| self.skipped.iter().any(|pattern| names::matches(pattern, name));
        self.stored.as_ref().map_or(Ok(()), |stored| stored.check_all_taken(is_skipped))
    }

    /// Fails if a stored tensor whose name matches `pattern` was not used, even if it was skipped.
    pub fn check_all_used(&self, pattern: &str) -> Result<()> {
        self.stored.as_ref().map_or(Ok(()), |stored| stored.check_all_taken(|name| !names::matches(pattern, name)))
    }

    /// How MLX would nest this model's names.
    pub(crate) fn saved_nesting(&self) -> Nesting {
        let is_nested = self.stored.as_ref().is_some_and(|stored| stored.nesting != Nesting::None);
        if is_nested || self.config.has("text_config") { Nesting::Mlx } else { Nesting::None }
    }

    pub(crate) fn is_stored(&self, module: &str) -> bool {
        self.stored.as_ref().is_some_and(|stored| stored.codes_name(module).is_some())
    }

    fn earlier(&self, name: &str) -> Option<&Used> {
        self.places.get(name).map(|&place| &self.used[place])
    }

    /// Reads by the first of `aliases`; settings may use any of them.
    pub(crate) fn find(&mut self, aliases: &[&str], shape: Shape, role: Role) -> Result<Matrix> {
        let matrix = self.weights(aliases, shape, role)?;
        let is_fp8 = matches!(matrix.format(), Format::Fp8 | Format::Fp8Block);
        Ok(if is_fp8 && self.scheme.wants_fp8_inputs(aliases, role) { matrix.with_fp8_inputs() } else { matrix })
    }

    fn weights(&mut self, aliases: &[&str], shape: Shape, role: Role) -> Result<Matrix> {
        let (module, columns, delicate) = (aliases[0], shape.columns, role == Role::Delicate);
        checked_size(module, &shape.of(shape.rows, columns), MAX_MATRIX)?;
        let Some(stored) = &mut self.stored else {
            let format = match &self.quantization {
                Some(settings) => settings.format(aliases, columns, self.scheme.float, delicate),
                None => self.scheme.format(aliases, columns, role),
            };
            let rms = if let Role::Embedding { rms } = role { rms } else { (columns as f32).sqrt().recip() };
            return random::matrix(module, [shape.all_rows(), columns], format, rms);
        };
        let matrix = stored.matrix(module, shape)?;
        self.quantized_if_asked(matrix, aliases, role)
    }

    pub(crate) fn quantized_if_asked(&self, matrix: Matrix, aliases: &[&str], role: Role) -> Result<Matrix> {
        let (columns, delicate) = (matrix.columns(), role == Role::Delicate);
        match (&self.quantization, matrix.format()) {
            (None, _) => Ok(matrix),
            (Some(settings), Format::Float(float)) => {
                quantize::quantized(matrix, settings.format(aliases, columns, float, delicate))
            }
            (Some(_), _) => Err(Error::AlreadyQuantized),
        }
    }
}

fn checked_size(name: &str, shape: &[usize], most: usize) -> Result<usize> {
    let size = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size));
    size.filter(|size| (1..=most).contains(size))
        .ok_or_else(|| Error::tensor(name, format!("cannot have the shape {shape:?} that the config implies")))
}
