//! No kernel leaves a float operation to the compiler's discretion. This reads naga's tree of each one.

use naga::{BinaryOperator, Expression, Function, Handle, Literal, MathFunction, ScalarKind, Statement};

use super::{KERNELS, Parsed, parse};
use crate::kernel::{File, Kernel};

/// The float operations that are not pinned, or not allowed at all.
fn loose_operations(Parsed { module, info, .. }: &Parsed) -> Vec<String> {
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let mut loose = Vec::new();
    for (function, info) in functions.chain([(&module.entry_points[0].function, info.get_entry_point(0))]) {
        let name = function.name.as_deref().unwrap_or_default();
        let is_float = |value: Handle<Expression>| {
            info[value].ty.inner_with(&module.types).scalar_kind() == Some(ScalarKind::Float)
        };
        for (value, expression) in function.expressions.iter() {
            let is_pinned = || is_argument_of_pin(module, function, value);
            let is_allowed = match *expression {
                Expression::Binary { op, left, .. } if is_float(left) => match op {
                    BinaryOperator::Add | BinaryOperator::Subtract | BinaryOperator::Multiply => is_pinned(),
                    BinaryOperator::Less => name == "is_less",
                    _ => false,
                },
                Expression::Math { fun: MathFunction::Fma, .. } => is_pinned(),
                Expression::Math { fun: MathFunction::Unpack2x16float, .. } => name == "widen_f16",
                Expression::Math { arg, .. } => !is_float(arg) && !is_float(value),
                Expression::Unary { expr: operand, .. } | Expression::Relational { argument: operand, .. } => {
                    !is_float(operand)
                }
                // A compiler would fold a sum or a product with it, and lose a NaN or the sign of a zero.
                Expression::Literal(Literal::F32(number)) => number != 0.0,
                Expression::SubgroupOperationResult { .. } | Expression::AtomicResult { .. } => !is_float(value),
                _ => true,
            };
            if !is_allowed {
                loose.push(format!("{expression:?} in {name}"));
            }
        }
    }
    loose
}

fn is_argument_of_pin(module: &naga::Module, caller: &Function, value: Handle<Expression>) -> bool {
    caller.body.iter().any(|statement| match statement {
        Statement::Call { function, arguments, .. } => {
            matches!(module.functions[*function].name.as_deref(), Some("pin" | "pin4")) && arguments[..] == [value]
        }
        _ => false,
    })
}

#[test]
fn every_float_operation_is_pinned() {
    for parsed in KERNELS.iter() {
        assert_eq!(loose_operations(parsed), [] as [&str; 0], "{}", parsed.kernel.name());
    }
}

#[test]
fn a_loose_operation_is_found() {
    let count = |expression: &str| {
        let generated = format!("fn run(group: vec3u, thread: u32) {{ let a = f32(thread); let b = {expression}; }}");
        loose_operations(&parse(Kernel { generated, ..Kernel::new(1, &[File::Functions]) })).len()
    };
    assert_eq!(count("add(mul(a, a), divide(a, 3f))"), 0);
    for loose in
        ["a * a", "pin(a * a + a)", "pin(a / 3f)", "fma(a, a, a)", "exp(a)", "max(a, 1f)", "-a", "a != a", "add(a, 0f)"]
    {
        assert_eq!(count(loose), 1, "{loose}");
    }
}
