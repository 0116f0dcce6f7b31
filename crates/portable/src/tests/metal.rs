//! Every kernel translates to Metal, with its pins. Whether Apple's compiler accepts the text shows only on a Mac.

use naga::back::msl;
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};

use super::{KERNELS, Parsed};

/// The functions of Metal's library that the kernels may call: `fma`, and those that only take or move integers.
const ALLOWED_CALLS: [&str; 13] = [
    "all",
    "any",
    "atomic_exchange_explicit",
    "atomic_fetch_add_explicit",
    "atomic_fetch_max_explicit",
    "atomic_fetch_min_explicit",
    "atomic_load_explicit",
    "atomic_store_explicit",
    "clz",
    "fma",
    "max",
    "min",
    "select",
];

fn translate(Parsed { kernel, module, info }: &Parsed) -> String {
    let options = msl::Options { lang_version: (2, 4), zero_initialize_workgroup_memory: false, ..Default::default() };
    let written = msl::write_string(module, info, &options, &msl::PipelineOptions::default());
    let (text, translated) = written.unwrap_or_else(|error| panic!("{}: {error}", kernel.name()));
    assert!(translated.entry_point_names.iter().all(Result::is_ok), "{}", kernel.name());
    text
}

/// The body of each function that returns a float or a vector of them, by its name.
fn float_functions(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split("\n}\n").filter_map(|function| {
        let (head, body) = function.split_once("\n) {\n")?;
        let signature = head.lines().rfind(|line| line.ends_with('('))?;
        let (result, name) = signature.trim_end_matches('(').rsplit_once(' ')?;
        result.contains("float").then_some((name.trim_end_matches('_'), body))
    })
}

#[test]
fn every_kernel_keeps_its_pins_in_metal_and_calls_no_inexact_built_in() {
    KERNELS.par_iter().for_each(|parsed| {
        let (name, text) = (parsed.kernel.name(), translate(parsed));
        for called in text.split("metal::").skip(1).filter_map(|rest| rest.split_once('(')).map(|(called, _)| called) {
            let is_function = called.chars().all(|it| it.is_ascii_lowercase() || it == '_' || it == ':');
            // naga clamps a float before it converts one to an integer.
            let is_allowed = ALLOWED_CALLS.contains(&called) || ["threadgroup_barrier", "clamp"].contains(&called);
            assert!(!is_function || is_allowed, "{name} calls {called}");
        }
        let body_of = |wanted: &str| float_functions(&text).find(|(name, _)| *name == wanted).map(|(_, body)| body);
        for (pin, operations) in [("pin", &["add", "sub", "mul", "mad"][..]), ("pin4", &["add4", "mul4", "mad4"])] {
            let body = body_of(pin).unwrap_or_else(|| panic!("{name} has no {pin}:\n{text}"));
            assert!(
                body.contains("as_type<") && body.contains(" ^ ") && body.contains("opaque_zero"),
                "{name}: {body}"
            );
            assert!(
                operations.iter().all(|operation| body_of(operation).is_some_and(|body| body.contains(pin))),
                "{name}"
            );
        }
        assert_eq!(text.matches("metal::fma(").count(), 2, "{name}");
    });
}
