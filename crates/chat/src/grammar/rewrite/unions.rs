//! Makes a `oneOf` an `anyOf`, which grammars can follow, where its branches can be kept from overlapping.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::schema::{declared_types, listed_values, required_keys, resolve, type_of};

/// How far a union is followed through references and other unions.
const MAX_DEPTH: usize = 8;
/// Of the leaves of all a schema's unions. Many unions may share the same ones.
const MAX_LEAF_BYTES: usize = 4 << 20;
/// Objects with no tag are compared in pairs.
const MAX_UNTAGGED_OBJECTS: usize = 64;

/// A typed schema that a branch of a union stands for, or is one of.
struct Leaf<'a> {
    branch: usize,
    pointer: String,
    schema: &'a Value,
}

impl Leaf<'_> {
    fn is_object(&self) -> bool {
        listed_values(self.schema).is_none() && (self.is_untyped() || declared_types(self.schema).contains(&"object"))
    }

    /// It speaks of keys, and so lets any value pass that is no object.
    fn is_untyped(&self) -> bool {
        self.schema.get("type").is_none() && listed_values(self.schema).is_none()
    }

    /// A key that `other` requires, and that this does not mention.
    fn lacks<'a>(&self, other: &Leaf<'a>) -> Option<&'a str> {
        let is_mentioned = |key: &str| {
            self.schema["properties"].get(key).is_some() || required_keys(self.schema).any(|own| own == key)
        };
        required_keys(other.schema).find(|key| !is_mentioned(key))
    }

    fn is_closed(&self) -> bool {
        self.schema["additionalProperties"] == false && self.schema.get("patternProperties").is_none()
    }
}

/// What keeps the values of an object from matching another branch.
enum Edit {
    MustBeObject,
    Require(String),
    Forbid(String),
}

pub(super) struct Unions {
    bytes_left: usize,
}

impl Unions {
    pub(super) fn new() -> Self {
        Self { bytes_left: MAX_LEAF_BYTES }
    }

    /// Does nothing unless the schema at `pointer` has a `oneOf` that can be made an `anyOf`.
    pub(super) fn make_inclusive(&mut self, root: &mut Value, pointer: &str) -> Option<()> {
        for (leaf, edit) in self.edits(root, pointer)? {
            let keywords = root.pointer_mut(&leaf)?.as_object_mut()?;
            match edit {
                Edit::MustBeObject => _ = keywords.insert("type".to_owned(), "object".into()),
                Edit::Require(key) => keywords.entry("required").or_insert(json!([])).as_array_mut()?.push(key.into()),
                Edit::Forbid(key) => {
                    keywords.entry("properties").or_insert(json!({})).as_object_mut()?.insert(key, false.into());
                }
            }
        }
        let union = root.pointer_mut(pointer)?.as_object_mut()?;
        let branches = union.shift_remove("oneOf")?;
        union.insert("anyOf".to_owned(), branches);
        Some(())
    }

    /// After these, no value of one branch matches another. Each comes with the pointer of its leaf.
    fn edits(&mut self, root: &Value, pointer: &str) -> Option<Vec<(String, Edit)>> {
        let union = root.pointer(pointer).filter(|union| union.get("anyOf").is_none())?;
        let mut leaves = Vec::new();
        for branch in 0..union["oneOf"].as_array()?.len() {
            self.find_leaves(root, branch, format!("{pointer}/oneOf/{branch}"), 0, &mut leaves)?;
        }
        let is_all_objects = leaves.iter().all(|leaf| leaf.is_untyped() || leaf.schema["type"] == "object");
        if !differ_but_for_objects(&leaves) || (leaves.iter().any(Leaf::is_untyped) && !is_all_objects) {
            return None;
        }
        leaves.retain(Leaf::is_object);
        let has_rivals = leaves.iter().any(|leaf| leaf.branch != leaves[0].branch);
        let mut edits =
            if has_rivals { require_tag(root, union, &leaves).or_else(|| forbid_keys(&leaves))? } else { Vec::new() };
        edits.extend(leaves.into_iter().filter(Leaf::is_untyped).map(|leaf| (leaf.pointer, Edit::MustBeObject)));
        Some(edits)
    }

    /// Collects the leaves of the schema at `pointer`. Fails if it may hold a value of which they say nothing.
    fn find_leaves<'a>(
        &mut self,
        root: &'a Value,
        branch: usize,
        pointer: String,
        depth: usize,
        leaves: &mut Vec<Leaf<'a>>,
    ) -> Option<()> {
        self.bytes_left = self.bytes_left.checked_sub(pointer.len())?;
        let schema = root.pointer(&pointer).filter(|_| depth < MAX_DEPTH)?;
        let inner = ["oneOf", "anyOf", "allOf"].into_iter().find_map(|key| Some((key, schema[key].as_array()?.len())));
        if ["type", "const", "enum", "properties", "required"].iter().any(|keyword| schema.get(keyword).is_some()) {
            self.bytes_left = self.bytes_left.saturating_sub(schema.to_string().len());
            leaves.push(Leaf { branch, pointer, schema });
        } else if let Some(reference) = schema["$ref"].as_str() {
            self.find_leaves(root, branch, reference.strip_prefix('#')?.to_owned(), depth + 1, leaves)?;
        } else if *schema != false {
            let (keyword, count) = inner.filter(|&(keyword, count)| count == 1 || keyword != "allOf")?;
            for index in 0..count {
                self.find_leaves(root, branch, format!("{pointer}/{keyword}/{index}"), depth + 1, leaves)?;
            }
        }
        Some(())
    }
}

/// Gives things to branches, each to one.
#[derive(Default)]
struct Claims(HashMap<String, usize>);

impl Claims {
    /// Whether `thing` was free, or is the branch's already.
    fn claim(&mut self, thing: String, branch: usize) -> bool {
        *self.0.entry(thing).or_insert(branch) == branch
    }

    /// As [`claim`](Self::claim), for scalars that count as one if they are equal, as 1 and 1.0 are.
    fn claim_value(&mut self, value: &Value, branch: usize) -> bool {
        match value {
            Value::Array(_) | Value::Object(_) => false,
            Value::Number(number) => number.as_f64().is_some_and(|real| self.claim((real + 0.0).to_string(), branch)),
            _ => self.claim(value.to_string(), branch),
        }
    }
}

/// Whether no value other than an object matches two branches, going by their types and listed values.
fn differ_but_for_objects(leaves: &[Leaf]) -> bool {
    let (mut types, mut values) = (Claims::default(), Claims::default());
    let has_own_types = leaves.iter().filter(|leaf| listed_values(leaf.schema).is_none()).all(|leaf| {
        let mut kinds = declared_types(leaf.schema).into_iter().filter(|&kind| kind != "object");
        kinds.all(|kind| types.claim(kind.replace("integer", "number"), leaf.branch))
    });
    has_own_types
        && leaves.iter().all(|leaf| {
            listed_values(leaf.schema).unwrap_or_default().iter().all(|value| {
                types.0.get(type_of(value)).is_none_or(|&owner| owner == leaf.branch)
                    && values.claim_value(value, leaf.branch)
            })
        })
}

/// Requires a key for which each branch lists values of its own, if there is one. A default does not make it optional.
fn require_tag(root: &Value, union: &Value, objects: &[Leaf]) -> Option<Vec<(String, Edit)>> {
    let is_tag = |key: &&str| {
        let mut claims = Claims::default();
        objects.iter().all(|object| {
            let property = &object.schema["properties"][key];
            let target = property["$ref"].as_str().and_then(|reference| resolve(root, reference));
            let values = listed_values(property).or(target.and_then(listed_values));
            values.is_some_and(|values| values.iter().all(|value| claims.claim_value(value, object.branch)))
        })
    };
    let own_keys = objects.first()?.schema["properties"].as_object()?.keys().map(String::as_str);
    let tag = union["discriminator"]["propertyName"].as_str().into_iter().chain(own_keys).find(is_tag)?;
    let optional = objects.iter().filter(|object| required_keys(object.schema).all(|key| key != tag));
    Some(optional.map(|object| (object.pointer.clone(), Edit::Require(tag.to_owned()))).collect())
}

/// Forbids each object a key that each of its rivals requires, unless that rival forbids one of its own.
fn forbid_keys(objects: &[Leaf]) -> Option<Vec<(String, Edit)>> {
    if objects.len() > MAX_UNTAGGED_OBJECTS {
        return None;
    }
    let mut edits = Vec::new();
    for object in objects {
        for rival in objects.iter().filter(|rival| rival.branch != object.branch) {
            if !(rival.is_closed() && rival.lacks(object).is_some()) {
                edits.push((object.pointer.clone(), Edit::Forbid(object.lacks(rival)?.to_owned())));
            }
        }
    }
    Some(edits)
}
