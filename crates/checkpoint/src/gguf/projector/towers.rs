//! For each kind of projector, the config, the preprocessor's settings and the tensor names that its converter started
//! from. What a file does not record is as in the published models.

use serde_json::{Value, json};

use crate::Result;
use crate::gguf::translation::Translation;
use crate::shuffle::Shuffle;

const PREPROCESSOR: &str = "preprocessor_config.json";
const PROCESSOR: &str = "processor_config.json";
const CHANNELS: usize = 3;
const EPSILON: &str = "attention.layer_norm_epsilon";
const SCALE_FACTOR: &str = "projector.scale_factor";
const PATCHES: &str = "v.patch_embd.weight";

type Modules = &'static [(&'static str, &'static str)];

#[derive(Debug)]
pub struct Tower {
    /// Its `projector_type`.
    pub kind: &'static str,
    /// Those of the models that it serves.
    architectures: &'static [&'static str],
    /// The config's keys for the tokens that mark an image, each with its token.
    pub markers: &'static [(&'static str, &'static str)],
    /// The files that `translate` writes.
    pub files: &'static [&'static str],
    /// It is given the projector's translation, and then the model's.
    pub translate: fn(&mut Translation, &mut Translation) -> Result<()>,
}

static TOWERS: [Tower; 3] = [
    Tower {
        kind: "qwen3vl_merger",
        architectures: &["qwen35", "qwen35moe", "qwen4exp"],
        markers: &[
            ("image_token_id", "<|image_pad|>"),
            ("vision_start_token_id", "<|vision_start|>"),
            ("vision_end_token_id", "<|vision_end|>"),
        ],
        files: &[PREPROCESSOR],
        translate: qwen,
    },
    Tower {
        kind: "gemma4v",
        architectures: &["gemma4"],
        markers: &[("image_token_id", "<|image|>"), ("boi_token_id", "<|image>"), ("eoi_token_id", "<image|>")],
        files: &[PREPROCESSOR],
        translate: gemma4,
    },
    Tower {
        kind: "idefics3",
        architectures: &["llama"],
        markers: &[("image_token_id", "<image>")],
        files: &[PREPROCESSOR, PROCESSOR],
        translate: idefics3,
    },
];

impl Tower {
    pub fn of(architecture: &str) -> Option<&'static Self> {
        TOWERS.iter().find(|tower| tower.architectures.contains(&architecture))
    }
}

/// The sizes that every tower has.
struct Sizes {
    width: usize,
    heads: usize,
    patch: usize,
}

impl Sizes {
    fn of(t: &Translation) -> Result<Self> {
        let [width, heads, patch] =
            ["embedding_length", "attention.head_count", "patch_size"].map(|key| t.keys.size(key));
        Ok(Self { width: width?, heads: heads?, patch: patch? })
    }

    /// Of the kernel that embeds patches, as ggml keeps it.
    fn kernel(&self) -> [usize; 4] {
        [self.width, CHANNELS, self.patch, self.patch]
    }
}

/// Writes the preprocessor's file: its `own` settings, and how bytes are scaled.
fn preprocessor(t: &mut Translation, mut own: Value) -> Result<()> {
    for key in ["image_mean", "image_std"] {
        own[key] = json!(t.keys.get::<Vec<f64>>(key)?);
    }
    t.files.insert(PREPROCESSOR, own);
    Ok(())
}

fn qwen(t: &mut Translation, text: &mut Translation) -> Result<()> {
    const OUTER: Modules = &[
        ("v.patch_embd", "patch_embed.proj"),
        ("v.position_embd", "pos_embed"),
        ("v.post_ln", "merger.norm"),
        ("mm.0", "merger.linear_fc1"),
        ("mm.2", "merger.linear_fc2"),
    ];
    const BLOCK: Modules = &[
        ("ln1", "norm1"),
        ("attn_qkv", "attn.qkv"),
        ("attn_out", "attn.proj"),
        ("ln2", "norm2"),
        ("ffn_up", "mlp.linear_fc1"),
        ("ffn_down", "mlp.linear_fc2"),
    ];
    /// An image is given as this many frames, and the converter keeps a kernel for each.
    const FRAMES: usize = 2;
    const SECTIONS: &str = "rope.dimension_sections";
    let sizes @ Sizes { width, heads, patch } = Sizes::of(t)?;
    let (merged, deepstack) = (t.keys.size_or("spatial_merge_size", 2)?, t.keys.or("is_deepstack_layers", Vec::new())?);
    let deepstack: Vec<usize> =
        (0..).zip(deepstack).filter_map(|(layer, is_tapped): (_, bool)| is_tapped.then_some(layer)).collect();
    t.set(json!({"vision_config": {
        "depth": t.layers,
        "hidden_size": width,
        "intermediate_size": t.keys.size("feed_forward_length")?,
        "num_heads": heads,
        "hidden_act": "gelu_pytorch_tanh",
        "in_channels": CHANNELS,
        "patch_size": patch,
        "temporal_patch_size": FRAMES,
        "spatial_merge_size": merged,
        "num_position_embeddings": (t.keys.size("image_size")? / patch).pow(2),
        "out_hidden_size": t.keys.size("projection_dim")?,
        "deepstack_visual_indexes": deepstack,
    }}));
    let areas = json!({
        "shortest_edge": t.keys.size_or("image_min_pixels", 1 << 16)?,
        "longest_edge": t.keys.bounded_or("image_max_pixels", 1 << 24, usize::MAX)?,
    });
    let settings = json!({
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": areas,
        "patch_size": patch,
        "temporal_patch_size": FRAMES,
        "merge_size": merged,
    });
    preprocessor(t, settings)?;

    // In text alone the sections all turn alike, so the model's own translation leaves them out.
    text.keys.only::<bool>("rope.section_order", &[])?;
    let sections: Vec<usize> = text.keys.get(SECTIONS)?;
    let [time, rows, columns, 0] = sections[..] else {
        return Err(text.keys.wrong(SECTIONS, "but must be three sizes and a zero"));
    };
    text.config["rope_parameters"]["mrope_section"] = json!([time, rows, columns]);
    text.config["rope_parameters"]["mrope_interleaved"] = json!(true);

    let by_channel = Shuffle { start: 0, outer: CHANNELS, inner: FRAMES, piece: patch * patch };
    let frames = [PATCHES, "v.patch_embd.weight.1"];
    t.regroup(&frames, &sizes.kernel(), by_channel, &[width, CHANNELS, FRAMES, patch, patch])?;
    t.rename(["", "model.visual."], OUTER);
    for layer in 0..t.layers {
        t.rename([&format!("v.blk.{layer}."), &format!("model.visual.blocks.{layer}.")], BLOCK);
    }
    Ok(())
}

fn gemma4(t: &mut Translation, text: &mut Translation) -> Result<()> {
    const OUTER: Modules = &[
        ("v.patch_embd", "vision_tower.patch_embedder.input_proj"),
        ("v.position_embd.weight!", "vision_tower.patch_embedder.position_embedding_table"),
        ("v.std_bias!", "vision_tower.std_bias"),
        ("v.std_scale!", "vision_tower.std_scale"),
        ("mm.input_projection", "embed_vision.embedding_projection"),
    ];
    const NORMS: Modules = &[
        ("ln1", "input_layernorm"),
        ("attn_q_norm", "self_attn.q_norm"),
        ("attn_k_norm", "self_attn.k_norm"),
        ("attn_post_norm", "post_attention_layernorm"),
        ("ln2", "pre_feedforward_layernorm"),
        ("ffn_post_norm", "post_feedforward_layernorm"),
    ];
    const PRODUCTS: Modules = &[
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_out", "self_attn.o_proj"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
    ];
    const OF_A_PRODUCT: Modules = &[
        ("weight!", "linear.weight"),
        ("input_min!", "input_min"),
        ("input_max!", "input_max"),
        ("output_min!", "output_min"),
        ("output_max!", "output_max"),
    ];
    const IMAGE_ROWS: usize = 280;
    let sizes @ Sizes { width, heads, patch } = Sizes::of(t)?;
    let (pooled, head_width) = (t.keys.size_or(SCALE_FACTOR, 3)?, t.size_of("v.blk.0.attn_q_norm.weight", 0)?);
    t.set(json!({"vision_config": {
        "num_hidden_layers": t.layers,
        "hidden_size": width,
        "intermediate_size": t.keys.size("feed_forward_length")?,
        "num_attention_heads": heads,
        "num_key_value_heads": t.size_of("v.blk.0.attn_k.weight", 0)? / head_width,
        "head_dim": head_width,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": t.keys.positive(EPSILON, None)?,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "patch_size": patch,
        "pooling_kernel_size": pooled,
        "position_embedding_size": t.size_of("v.position_embd.weight", 1)?,
        "standardize": t.shape("v.std_bias").is_some(),
        "use_clipped_linears": t.shape("v.blk.0.attn_q.input_min").is_some(),
    }}));
    let settings = json!({
        "image_processor_type": "Gemma4ImageProcessor",
        "do_normalize": false,
        "patch_size": patch,
        "pooling_kernel_size": pooled,
        "max_soft_tokens": IMAGE_ROWS,
    });
    preprocessor(t, settings)?;

    // Files do not say whether an image's rows see each other. They do in the models that have no inputs for each layer.
    let is_two_way = text.config["hidden_size_per_layer_input"] == 0;
    text.set(json!({"use_bidirectional_attention": is_two_way.then_some("vision")}));
    text.set(json!({"pad_token_id": text.file.or::<u32>("tokenizer.ggml.padding_token_id", 0)?}));

    let by_pixel = Shuffle { start: 0, outer: patch * patch, inner: CHANNELS, piece: 1 };
    t.regroup(&[PATCHES], &sizes.kernel(), by_pixel, &[width, patch * patch * CHANNELS])?;
    t.rename(["", "model."], OUTER);
    for layer in 0..t.layers {
        let (from, to) = (format!("v.blk.{layer}."), format!("model.vision_tower.encoder.layers.{layer}."));
        t.rename([&from, &to], NORMS);
        for (own, original) in PRODUCTS {
            t.rename([&format!("{from}{own}."), &format!("{to}{original}.")], OF_A_PRODUCT);
        }
    }
    // The bounds are scalars, to which the converter gave an axis.
    t.named.values_mut().filter(|tensor| tensor.shape == [1]).for_each(|tensor| tensor.shape.clear());
    Ok(())
}

fn idefics3(t: &mut Translation, _text: &mut Translation) -> Result<()> {
    const OUTER: Modules = &[
        ("v.patch_embd", "vision_model.embeddings.patch_embedding"),
        ("v.position_embd", "vision_model.embeddings.position_embedding"),
        ("v.post_ln", "vision_model.post_layernorm"),
        ("mm.model.fc", "connector.modality_projection.proj"),
    ];
    const BLOCK: Modules = &[
        ("ln1", "layer_norm1"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_out", "self_attn.out_proj"),
        ("ln2", "layer_norm2"),
    ];
    /// The tiles along an image's longer side, in the files that do not say.
    const USUAL_TILES: usize = 4;
    let Sizes { width, heads, patch } = Sizes::of(t)?;
    let (tile, merged) = (t.keys.size("image_size")?, t.keys.size(SCALE_FACTOR)?);
    // Older converters exchanged these two names.
    let [up, down] = match [t.size_of("v.blk.0.ffn_up.weight", 0)?, t.size_of("v.blk.0.ffn_up.weight", 1)?] {
        [rows, columns] if rows == width && columns != width => ["ffn_down", "ffn_up"],
        _ => ["ffn_up", "ffn_down"],
    };
    t.set(json!({"model_type": "idefics3", "scale_factor": merged, "vision_config": {
        "num_hidden_layers": t.layers,
        "hidden_size": width,
        "intermediate_size": t.size_of(&format!("v.blk.0.{up}.weight"), 0)?,
        "num_attention_heads": heads,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": t.keys.positive(EPSILON, None)?,
        "num_channels": CHANNELS,
        "image_size": tile,
        "patch_size": patch,
    }}));
    let settings = json!({
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": t.keys.size_or("preproc_image_size", USUAL_TILES * tile)?},
        "max_image_size": {"longest_edge": tile},
    });
    preprocessor(t, settings)?;
    t.files.insert(PROCESSOR, json!({"image_seq_len": (tile / patch / merged).pow(2)}));

    t.rename(["", "model."], OUTER);
    for layer in 0..t.layers {
        let (from, to) = (format!("v.blk.{layer}."), format!("model.vision_model.encoder.layers.{layer}."));
        t.rename([&from, &to], BLOCK);
        t.rename([&from, &to], &[(up, "mlp.fc1"), (down, "mlp.fc2")]);
    }
    Ok(())
}
