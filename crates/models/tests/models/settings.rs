//! Whatever in a checkpoint can change results is honoured or refused by name, and the rest does no harm.

use std::path::Path;
use std::{env, fs};

use serde_json::{Value, json};
use verbatim_models::{DraftOptions, LoadOptions, Model, load};
use verbatim_program::{Format, Op};

use crate::faults::assert_refused;
use crate::tensors::{self, Tensor};
use crate::{RANDOM, as_stored, edited, loaded, read_json, testdata, tiny, tiny_names};

fn with(name: &str, changes: Value) -> Model {
    as_stored(edited(name, changes).path())
}

fn digest(model: &Model) -> [u8; 32] {
    model.digest(None).unwrap()
}

fn yarn(more: Value) -> Value {
    let mut scaling = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096});
    scaling.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    json!({"rope_scaling": scaling})
}

#[test]
fn attn_factor_multiplies_yarns_own() {
    let magnitude = |more| {
        let model = with("qwen2", yarn(more));
        let mut ops = model.program.nodes().iter().map(|node| &node.op);
        ops.find_map(|op| if let Op::Rope { rotary, .. } = op { Some(rotary.magnitude) } else { None }).unwrap()
    };
    // 0.1 ln 4 + 1, and then its inverse as DeepSeek publishes it.
    assert_eq!(magnitude(json!({})), 1.138_629_4);
    assert_eq!(magnitude(json!({"attn_factor": 0.878_248_856_286_941_9})), 1.0);
    assert_eq!(magnitude(json!({"attn_factor": 0.5, "attention_factor": 2.0})), 2.0);
}

#[test]
fn other_spellings_give_the_same_model() {
    let usual_yarn = yarn(json!({}));
    let mut original_outside = yarn(json!({"original_max_position_embeddings": 64}));
    original_outside["original_max_position_embeddings"] = json!(4096);
    let mut by_layer = read_json(&tiny("gemma3").join("config.json"))["text_config"].take();
    by_layer["rope_parameters"] = json!({
        "full_attention": by_layer["rope_scaling"].take(), "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    });
    by_layer["layer_types"] = json!(["sliding_attention", "full_attention"]);
    let cases = [
        ("gemma3", json!({}), json!({"text_config": by_layer})),
        ("gpt_oss", json!({}), json!({"layer_types": null, "num_experts_per_tok": null, "rope_theta": null})),
        ("mistral", json!({}), json!({"layer_types": ["sliding_attention", "sliding_attention"]})),
        ("phi3", json!({"sliding_window": null}), json!({"sliding_window": 262_144, "interpolate_factor": 1})),
        ("smollm3", json!({}), json!({"no_rope_layers": null})),
        ("nemotron_h", json!({}), json!({"head_dim": null, "attention_head_dim": 32})),
        ("nemotron_h", json!({}), json!({"n_groups": 1, "mamba_n_groups": 2, "conv_kernel": null, "mamba_d_conv": 4})),
        ("qwen3", json!({}), json!({"qk_norm": true, "use_qk_norm": true, "rope_type": "default"})),
        ("qwen2", json!({}), json!({"sliding_window": 24.0, "max_position_embeddings": 1.6384e4})),
        ("qwen2", json!({"use_sliding_window": false}), json!({"sliding_window": null})),
        ("qwen2", usual_yarn.clone(), original_outside),
        ("qwen2", usual_yarn.clone(), json!({"rope_scaling": {}, "rope_parameters": usual_yarn["rope_scaling"]})),
    ];
    for (name, usual, other) in cases {
        assert_eq!(digest(&with(name, usual)), digest(&with(name, other.clone())), "{other}");
    }
}

#[test]
fn attention_that_differs_only_in_long_streams_caps_the_context() {
    let chunks = json!({"chunk_size": 4096, "local_size": 128, "original_max_position_embeddings": 4096});
    assert_eq!(with("qwen2", json!({"dual_chunk_attention_config": chunks})).context, 4096);
    assert_eq!(with("llama", json!({"sliding_window": 512})).context, 512);
    assert_eq!(with("llama", json!({"sliding_window": 512.0})).context, 512);
    assert_eq!(with("llama", json!({"sliding_window": -1})).context, 16384);
    assert_eq!(with("llama", json!({"sliding_window": 512, "use_sliding_window": false})).context, 16384);
    assert_eq!(with("qwen2", json!({"sliding_window": 512, "use_sliding_window": false})).context, 16384);
    assert_eq!(with("qwen2", json!({"sliding_window": 512})).context, 16384);
}

#[test]
fn settings_that_would_change_results_are_refused_by_name() {
    let rotation = json!({"config_groups": {"u": {"type": "hadamard"}}});
    let transformed = json!({"quant_method": "compressed-tensors", "transform_config": rotation});
    let cases = [
        ("llama", json!({"attention_multiplier": 1.0}), "attention_multiplier is 1.0"),
        ("llama", json!({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping is 50.0"),
        ("llama", json!({"final_logit_softcapping": 1.0}), "final_logit_softcapping is 1.0"),
        ("llama", json!({"residual_multiplier": 0}), "residual_multiplier is 0"),
        ("llama", json!({"use_alibi_bias": true}), "use_alibi_bias is true"),
        ("llama", json!({"norm_head": true}), "norm_head is true"),
        ("llama", json!({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}), "per_layer_config is"),
        ("llama", json!({"transformers_weights": "other.safetensors"}), "transformers_weights is"),
        ("llama", json!({"configuration_files": ["config.4.0.0.json"]}), "configuration_files is"),
        ("llama", json!({"sliding_window": [16, null]}), "sliding_window is [16,null]"),
        ("qwen3_5", json!({"dual_chunk_attention_config": {"chunk_size": 8}}), "dual_chunk_attention_config is"),
        ("llama", json!({"clip_qkv": 8}), "clip_qkv is 8"),
        ("llama", json!({"is_causal": false}), "is_causal is false"),
        ("llama", json!({"layer_types": ["sliding_attention", "full_attention"]}), "layer_types names"),
        ("llama", json!({"logits_scaling": 8.0}), "logits_scaling is 8.0"),
        ("llama", json!({"no_rope_layers": [1, 0]}), "no_rope_layers is [1,0]"),
        ("llama", json!({"rms_norm_eps": null, "layer_norm_eps": 1e-5}), "layer_norm_eps is"),
        ("llama", json!({"quantization_config": transformed}), "quantization_config.transform_config asks"),
        ("llama", json!({"quantization": {"bits": 4, "hadamard": true}}), "quantization.hadamard asks"),
        ("qwen2", yarn(json!({"llama_4_scaling_beta": 0.1})), "rope_scaling.llama_4_scaling_beta is not a known"),
        ("qwen2", yarn(json!({"extrapolation_factor": 0.5})), "rope_scaling.extrapolation_factor is 0.5"),
        ("qwen2", json!({"rope_scaling": {"factor": 2.0}}), "rope_scaling.rope_type is missing"),
        (
            "qwen3",
            json!({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}),
            "rope_parameters.full_attention",
        ),
        ("qwen3_moe", json!({"scoring_func": "sigmoid"}), "scoring_func is"),
        ("qwen3_moe", json!({"routed_scaling_factor": 2.5}), "routed_scaling_factor is 2.5"),
        ("qwen3_5", yarn(json!({})), "config.json: rope_scaling is"),
        ("gemma4", json!({"query_pre_attn_scalar": 256}), "query_pre_attn_scalar is 256"),
        ("nemotron_h", json!({"mamba_norm_before_gate": true}), "mamba_norm_before_gate is true"),
    ];
    for (name, changes, expected) in cases {
        assert_refused(edited(name, changes).path(), expected);
    }
    // With no such key transformers takes a window of its own, and with null it takes none.
    let folder = edited("qwen2", json!({}));
    let mut config = read_json(&folder.path().join("config.json"));
    config.as_object_mut().unwrap().remove("sliding_window");
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    assert_refused(folder.path(), "sliding_window is missing");
}

#[test]
fn leftovers_change_nothing_and_only_unknown_ones_are_reported() {
    let leftovers = json!({
        "_name_or_path": "x", "unsloth_fixed": true, "transformers.js_config": {}, "auto_map": {}, "use_mrope": false,
        "attention_dropout": 0.1, "logits_scaling": 1.0, "attn_logit_softcapping": null, "is_causal": true,
        "layer_norm_eps": 1e-12, "ffn_dim_multiplier": 1.3, "rope_traditional": false, "favourite_colour": "teal",
        "keys_to_ignore_at_inference": ["past_key_values"], "use_fused_rope": true, "grad_clip": 1.0,
        "rotary_pct": 1, "decoder_sparse_step": 1, "transformers_weights": "model.safetensors",
    });
    for name in tiny_names() {
        let (usual, littered) = (as_stored(&tiny(&name)), with(&name, leftovers.clone()));
        assert_eq!(usual.unknown_settings, [""; 0], "{name}");
        assert_eq!(littered.unknown_settings, ["favourite_colour"], "{name}");
        assert_eq!(digest(&usual), digest(&littered), "{name}");
    }
}

#[test]
fn fp8_matrices_want_fp8_inputs_where_the_checkpoint_asks_for_them() {
    let mut settings = read_json(&tiny("llama-compressed-tensors").join("config.json"))["quantization_config"].take();
    settings["config_groups"]["group_1"]["input_activations"] = json!({"type": "float", "num_bits": 8});
    let up_only = edited("llama-compressed-tensors", json!({"quantization_config": settings}));
    let cases = [
        (tiny("qwen3_moe-fp8"), Some("")),
        (tiny("nemotron_h-modelopt"), Some("")),
        (tiny("llama-compressed-tensors"), None),
        (up_only.path().to_owned(), Some("up_proj")),
    ];
    for (folder, part_of_name) in cases {
        for options in [LoadOptions::default(), RANDOM] {
            let model = loaded(&folder, &options);
            for matrix in model.program.matrices() {
                let is_fp8 = matches!(matrix.format(), Format::Fp8 | Format::Fp8Block);
                let is_named = part_of_name.is_some_and(|part| matrix.name().contains(part));
                assert_eq!(matrix.wants_fp8_inputs(), is_fp8 && is_named, "{matrix:?}");
            }
            assert_eq!(model.program.matrices().iter().any(|it| it.wants_fp8_inputs()), part_of_name.is_some());
        }
    }
    assert_ne!(digest(&as_stored(up_only.path())), digest(&as_stored(&tiny("llama-compressed-tensors"))));

    let benchmark = loaded(&testdata("../benchmarks/llama-8b-fp8"), &RANDOM);
    assert_eq!(benchmark.program.matrices().iter().filter(|it| it.wants_fp8_inputs()).count(), 32 * 7);
}

#[test]
fn an_adapter_beside_the_weights_is_refused() {
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        let folder = edited("llama", json!({}));
        fs::write(folder.path().join(file), "{}").unwrap();
        assert_refused(folder.path(), &format!("{file}: an adapter needs a folder of its own"));
    }
}

#[test]
fn tensors_that_cannot_change_the_logits_are_passed_over() {
    let folder = edited("llama", json!({}));
    #[rustfmt::skip]
    let names = [
        "q_scale", "kv_scale", "attn.prob_scale", "k_proj.k_bias", "v_proj.v_bias", "k_proj.output_scale",
        "prob_output_scale", "attn._k_scale", "k_global_scale", "kv_cache_scaling_factor", "q_proj.input_scale_ub",
        "q_proj.input_quantizer._amax", "rotary_emb.cos_cached", "q_proj._extra_state",
    ];
    let scalar = Tensor { entry: json!({"dtype": "F32", "shape": []}), bytes: 1_f32.to_le_bytes().into() };
    tensors::edit(folder.path(), |tensors| {
        tensors.extend(names.map(|name| (format!("model.layers.0.self_attn.{name}"), scalar.clone())));
        tensors.insert("v_head.summary.bias".to_owned(), scalar.clone());
    });
    assert_eq!(digest(&as_stored(folder.path())), digest(&as_stored(&tiny("llama"))));

    // These would change the product.
    for name in ["q_proj.pre_quant_scale", "q_proj.input_quantizer._pre_quant_scale", "q_proj.weight_scale"] {
        let (folder, name) = (edited("llama", json!({})), format!("model.layers.0.self_attn.{name}"));
        tensors::edit(folder.path(), |tensors| _ = tensors.insert(name.clone(), scalar.clone()));
        assert_refused(folder.path(), &format!("tensor {name} is not part of"));
    }
}

#[test]
fn a_tied_table_may_be_stored_as_the_head_alone() {
    let folder = edited("qwen2", json!({}));
    tensors::edit(folder.path(), |tensors| {
        let table = tensors.remove("model.embed_tokens.weight").unwrap();
        tensors.insert("lm_head.weight".to_owned(), table);
    });
    assert_eq!(digest(&as_stored(folder.path())), digest(&as_stored(&tiny("qwen2"))));
}

#[test]
fn a_head_in_its_own_file_is_found_through_the_index() {
    let head = |folder: &Path| {
        let drafter = as_stored(folder).own_drafter(&DraftOptions::default()).unwrap();
        drafter.map(|drafter| drafter.digest(None).unwrap())
    };
    for own_file in ["model_mtp.safetensors", "mtp/weights.safetensors"] {
        let folder = edited("../drafters/qwen3_5-mtp", json!({}));
        let file_of = |name: &str| if name.starts_with("mtp.") { own_file } else { "model.safetensors" }.to_owned();
        fs::create_dir(folder.path().join("mtp")).unwrap();
        tensors::write(folder.path(), &tensors::take(folder.path()), file_of);
        assert_eq!(head(folder.path()).unwrap(), head(&testdata("drafters/qwen3_5-mtp")).unwrap());
        fs::remove_file(folder.path().join(own_file)).unwrap();
        assert_eq!(head(folder.path()), None);
    }
}

#[test]
#[ignore = "needs the publishers' configs, in the folder that VERBATIM_CONFIGS names"]
fn published_configs_have_no_unknown_setting() {
    let children = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
    let models = children(Path::new(&env::var("VERBATIM_CONFIGS").unwrap()));
    let files = models.iter().filter(|model| model.is_dir()).flat_map(|model| children(model));
    let (folder, mut built) = (tempfile::tempdir().unwrap(), 0);
    for path in files.filter(|path| path.file_name().unwrap().to_str().unwrap().starts_with("config.")) {
        fs::write(folder.path().join("config.json"), read_json(&path).to_string()).unwrap();
        match load(folder.path(), &RANDOM) {
            Ok(model) => {
                assert_eq!(model.unknown_settings, [""; 0], "{}", path.display());
                built += 1;
            }
            // A family that is not implemented, or a drafter.
            Err(error) => {
                let message = error.to_string();
                assert!(message.contains("model_type is") || message.contains("architectures is"), "{message}");
            }
        }
    }
    assert!(built > 0);
}
