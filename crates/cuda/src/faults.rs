//! Planted faults, which show that the contract's gates can fail.
//!
//! Each is one edit to a real kernel's source, made only for a back end that [`Cuda::controls`](crate::Cuda::controls)
//! returns. The kernels themselves hold no trace of them.

pub struct Fault {
    pub name: &'static str,
    /// The contract's cases that must catch it.
    pub cases: &'static str,
    file: &'static str,
    right: &'static str,
    wrong: &'static str,
}

impl Fault {
    pub fn plant(&self, file: &str, text: &str) -> String {
        if file == self.file { text.replace(self.right, self.wrong) } else { text.to_owned() }
    }
}

pub const FAULTS: [Fault; 21] = [
    Fault {
        name: "a picture that sees no later key",
        cases: "picture/two-way/window20",
        file: "attention.cu",
        right: "max(own_end, piece.shared_end)",
        wrong: "own_end",
    },
    Fault {
        name: "a pooled key turned by its own row's coordinates",
        cases: "picture/turned",
        file: "angles.cu",
        right: "row * lags + lag",
        wrong: "row * lags",
    },
    Fault {
        name: "one row's adapter for its neighbour too",
        cases: "gated/bf16+bf16/adapters",
        file: "expand.cuh",
        right: "own_rows >> (j % 4 * 8 + k % 2) & 1",
        wrong: "own_rows >> (j % 4 * 8) & 1",
    },
    Fault {
        name: "a split chosen by row count",
        cases: "siblings/q4g64+q4g64+q4g64/width",
        file: "jobs.cuh",
        right: "return part * blocks / PARTS;",
        wrong: "return part * blocks / PARTS + (PARTS > 1 && TILE_ROWS > 16 && part == 1);",
    },
    Fault {
        name: "a dropped tail",
        cases: "residual/bf16/accuracy",
        file: "product.cu",
        right: "index < blocks; index++",
        wrong: "index + 1 < blocks; index++",
    },
    Fault {
        name: "a half-precision sum",
        cases: "integers/bf16/wide-sums",
        file: "product.cu",
        right: "fmaf(sums[i], own.x,",
        wrong: "fmaf(low_bf16(pack_bf16(sums[i], 0.0f)), own.x,",
    },
    Fault {
        name: "a result that follows the clock",
        cases: "residual/bf16/repeat",
        file: "product.cu",
        right: "part == 0 ? own.y : 0.0f",
        wrong: "own.y + 1e-6f * (clock() % 1021)",
    },
    Fault {
        name: "an unmasked key",
        cases: "attend/2x4x128/full/accuracy",
        file: "attention.cu",
        right: "key % 2) >= seen.count",
        wrong: "key % 2) > seen.count",
    },
    Fault {
        name: "one sink for the heads that share keys",
        cases: "attend/sinks/window128/accuracy",
        file: "spans.cuh",
        right: "sinks[head * SHARERS + query % SHARERS]",
        wrong: "sinks[head * SHARERS]",
    },
    Fault {
        name: "spans folded backwards",
        cases: "attend/2x3x64/full/width",
        file: "merge.cu",
        right: "min(start + i, merge.spans - 1)",
        wrong: "(merge.spans - 1 - min(start + i, merge.spans - 1))",
    },
    Fault {
        name: "a NaN kept in the value cache",
        cases: "attend/2x4x128/full/non-finite",
        file: "rowwise.cuh",
        right: "is_finite(rounded.at[i]) ? rounded.at[i] : 0.0f",
        wrong: "rounded.at[i]",
    },
    Fault {
        name: "a norm that knows its place in the batch",
        cases: "norm/576by576/batch",
        file: "rowwise.cuh",
        right: "/ GROUP + epsilon",
        wrong: "/ GROUP * (1.0f + 1e-6f * row) + epsilon",
    },
    Fault {
        name: "routing ties to the higher expert",
        cases: "route/2of8/accuracy",
        file: "route.cu",
        right: "__reduce_min_sync(ALL_LANES, key == best ? 32 * own + lane : NONE)",
        wrong: "__reduce_max_sync(ALL_LANES, key == best ? 32 * own + lane : 0)",
    },
    Fault {
        name: "tentative rows folded at once",
        cases: "recur/delta/2x32x4x16/rollback",
        file: "recur.cu",
        right: "items() - segment.tentative",
        wrong: "items()",
    },
    Fault {
        name: "a stale slot read at position 0",
        cases: "recur/delta/2x32x4x16/stale",
        file: "recur.cu",
        right: "segment.start != segment.kept",
        wrong: "true",
    },
    Fault {
        name: "a journal's decays exponentiated twice",
        cases: "recur/channels/2x32x2x32/rollback",
        file: "recur.cu",
        right: "if (item < segment.kept || item >= items())",
        wrong: "if (item >= items())",
    },
    Fault {
        name: "the first blocks gathered instead of the chosen",
        cases: "attend-chosen/pairs/2x3x64/5x4/accuracy",
        file: "gather.cuh",
        right: "u32(block[i]) * BLOCK + key % BLOCK",
        wrong: "key",
    },
    Fault {
        name: "an index key that depends on the step's first row",
        cases: "choose/4x128/40x4/width",
        file: "rowwise.cuh",
        right: "!live || (position + 1) % BLOCK != 0",
        wrong: "!live || (position + 1 + (row == 0)) % BLOCK != 0",
    },
    Fault {
        name: "a hyper-connection balanced once too little",
        cases: "branch-gates/2x528/2/accuracy",
        file: "gates.cu",
        right: "u32 round = 1;",
        wrong: "u32 round = 2;",
    },
    Fault {
        name: "noise keyed by the batch's row",
        cases: "sampler/1024/pick-invariance",
        file: "picking.cuh",
        right: "position(pick.position)",
        wrong: "position(pick.row)",
    },
    Fault {
        name: "another stream's pick taken as input",
        cases: "model/dense-bf16/run-ahead",
        file: "common.cuh",
        right: "previous_picks + ~given",
        wrong: "previous_picks",
    },
];

#[cfg(test)]
mod tests {
    use crate::kernel::headers::FILES;

    #[test]
    fn every_fault_edits_one_place() {
        for fault in super::FAULTS {
            let (_, text) = FILES.iter().find(|(name, _)| *name == fault.file).unwrap();
            assert_eq!(text.matches(fault.right).count(), 1, "{}", fault.name);
        }
    }
}
