//! Decoding against Pillow, and resizing against transformers. `tools/goldens/images.py` wrote `testdata/images`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use verbatim_checkpoint::ModelFiles;
use verbatim_image::{Detail, Error, Image, Preprocessor, Size};

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/images").join(name)
}

fn file(name: &str) -> Vec<u8> {
    fs::read(data("files").join(name)).unwrap()
}

fn names() -> Vec<String> {
    let entries = fs::read_dir(data("files")).unwrap();
    let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    assert!(names.len() > 30);
    names
}

fn listed<T: serde::de::DeserializeOwned>(name: &str) -> Vec<T> {
    serde_json::from_slice(&fs::read(data(name)).unwrap()).unwrap()
}

fn digest(bytes: &[u8]) -> String {
    const_hex::encode(&Sha256::digest(bytes)[..12])
}

fn decoded(bytes: impl Into<Vec<u8>>) -> Result<Vec<u8>, Error> {
    Ok(Image::new(bytes)?.decode()?.rgb)
}

/// A PNG whose every byte is a hash of its index.
fn noise(size: Size) -> Image {
    let byte = |index: u32| {
        let mixed = index.wrapping_mul(0x9E37_79B1);
        ((mixed ^ (mixed >> 15)).wrapping_mul(0x85EB_CA6B) >> 24) as u8
    };
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, size.width as u32, size.height as u32);
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::NoCompression);
    let rgb: Vec<u8> = (0..3 * size.area() as u32).map(byte).collect();
    encoder.write_header().unwrap().write_image_data(&rgb).unwrap();
    Image::new(bytes).unwrap()
}

fn read(model_type: &str, side: usize, files: &[(&str, Value)]) -> Result<Preprocessor, String> {
    let folder = tempfile::tempdir().unwrap();
    let model = ("config.json", json!({"model_type": model_type, "vision_config": {"image_size": 512}}));
    for (name, contents) in files.iter().chain([&model]) {
        fs::write(folder.path().join(name), contents.to_string()).unwrap();
    }
    Preprocessor::read(&ModelFiles::open(folder.path()).unwrap(), side).map_err(|error| error.to_string())
}

/// Qwen's, Gemma's and SmolVLM's, with no file of settings.
fn published() -> [Preprocessor; 3] {
    [("qwen3_5", 32), ("gemma4", 48), ("idefics3", 64)].map(|(model_type, side)| read(model_type, side, &[]).unwrap())
}

/// JPEG leaves its decoders some freedom, and Pillow's is libjpeg-turbo.
#[test]
fn every_kind_of_file_shows_what_pillow_shows() {
    for name in names() {
        let image = Image::new(file(&name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        let pixels = image.decode().unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(pixels.size, image.size(), "{name}");
        let expected = fs::read(data(&format!("displayed/{name}.ppm"))).unwrap();
        let header = format!("P6\n{} {}\n255\n", pixels.size.width, pixels.size.height);
        let expected = expected.strip_prefix(header.as_bytes()).unwrap_or_else(|| panic!("{name} is {}", pixels.size));
        let errors = pixels.rgb.iter().zip(expected).map(|(own, theirs)| usize::from(own.abs_diff(*theirs)));
        let (worst, total) = (errors.clone().max().unwrap(), errors.sum::<usize>());
        let is_near = name.ends_with(".jpg") && worst <= 8 && total < expected.len();
        assert!(worst == 0 || is_near, "{name} is off by up to {worst}, and by {total} in all");
    }
}

#[test]
fn decoders_give_the_recorded_pixels() {
    let recorded = include_str!("goldens/revision-1.txt");
    let lines = names().into_iter().map(|name| format!("{} {name}\n", digest(&decoded(file(&name)).unwrap())));
    let unrecorded: String = lines.filter(|line| !recorded.contains(line)).collect();
    assert_eq!(verbatim_image::REVISION, 1);
    assert!(unrecorded.is_empty(), "these are not in the record, to which only new files may be added:\n{unrecorded}");
}

#[test]
fn pictures_have_the_bytes_that_transformers_gives() {
    for case in listed::<Value>("resized.json") {
        let number = |value: &Value| value.as_u64().unwrap() as usize;
        let settings = [("preprocessor_config.json", case["settings"].clone())];
        let preprocessor = read(case["model_type"].as_str().unwrap(), number(&case["side"]), &settings).unwrap();
        let image = noise(Size::new(number(&case["size"][0]), number(&case["size"][1])));
        let layout = preprocessor.layout(image.size(), Detail::Auto).unwrap();
        let pictures = layout.pictures(&image).unwrap();
        assert_eq!(Vec::from_iter(pictures.iter().map(|picture| picture.size)), layout.sizes(), "{case}");
        assert_eq!(
            json!([pictures.len(), pictures[0].size.width, pictures[0].size.height]),
            case["pictures"],
            "{case}"
        );
        let bytes = pictures.into_iter().map(|picture| picture.rgb).collect::<Vec<_>>().concat();
        assert_eq!(digest(&bytes), case["sha256"], "{case}");
    }
}

#[test]
fn sizes_are_those_that_transformers_gives() {
    let [qwen, gemma, smolvlm] = published();
    for row in listed::<[usize; 8]>("sized.json") {
        let layout = |preprocessor: Preprocessor| preprocessor.layout(Size::new(row[0], row[1]), Detail::Auto).unwrap();
        assert_eq!(layout(qwen).sizes(), [Size::new(row[2], row[3])], "{row:?}");
        assert_eq!(layout(gemma).sizes(), [Size::new(row[4], row[5])], "{row:?}");
        assert_eq!(layout(smolvlm).tiles(), Some((row[7], row[6])), "{row:?}");
    }
}

#[test]
fn no_picture_has_more_tokens_than_its_settings_promise() {
    let mut settings = listed::<Value>("resized.json").swap_remove(0)["settings"].take();
    let bounded = [(1, 1), (4096, 4096), (60_000, 65_536), (1 << 20, 1 << 18)].map(|(least, most)| {
        settings["size"] = json!({"shortest_edge": least, "longest_edge": most});
        read("qwen3_5", 32, &[("preprocessor_config.json", settings.clone())]).unwrap()
    });
    assert_eq!(published().map(|preprocessor| preprocessor.most_tokens()), [16_384, 280, 64]);
    let lengths = || (1..60).map(|step| step * step * step / 4 + 1);
    for preprocessor in published().into_iter().chain(bounded) {
        for size in lengths().flat_map(|width| lengths().map(move |height| Size::new(width, height))) {
            let Ok(layout) = preprocessor.layout(size, Detail::Auto) else { continue };
            let tokens = preprocessor.tokens(layout.sizes()[0]);
            assert!((1..=preprocessor.most_tokens()).contains(&tokens), "{tokens} for {size} by {preprocessor:?}");
        }
    }
}

#[test]
fn detail_lowers_the_tokens_or_forbids_shrinking() {
    let tokens = |size, detail| {
        published().map(|preprocessor| {
            let sizes = preprocessor.layout(size, detail).ok()?.sizes();
            Some(sizes.into_iter().map(|size| preprocessor.tokens(size)).sum::<usize>())
        })
    };
    let (small, screen, huge) = (Size::new(640, 480), Size::new(1920, 1080), Size::new(8000, 6000));
    assert_eq!(tokens(screen, Detail::Auto), [2040, 264, 832].map(Some));
    assert_eq!(tokens(screen, Detail::Low), [252, 66, 64].map(Some));
    assert_eq!(tokens(small, Detail::Unshrunk), [300, 266, 832].map(Some));
    assert_eq!(tokens(screen, Detail::Unshrunk), [Some(2040), None, Some(832)]);
    assert_eq!(tokens(huge, Detail::Unshrunk), [None; 3]);
    assert_eq!(tokens(Size::new(201, 1), Detail::Auto).map(|tokens| tokens.is_some()), [false, true, true]);
}

#[test]
fn settings_that_would_give_other_numbers_are_refused_by_name() {
    let qwen = &listed::<Value>("resized.json")[0]["settings"];
    for (model_type, side, usual, key, value) in [
        ("qwen3_5", 32, qwen, "image_mean", json!([0.48, 0.46, 0.41])),
        ("qwen3_5", 32, qwen, "image_std", Value::Null),
        ("qwen3_5", 32, qwen, "do_normalize", json!(false)),
        ("qwen3_5", 32, qwen, "patch_size", json!(14)),
        ("qwen3_5", 32, qwen, "max_pixels", json!(0)),
        ("gemma4", 48, &json!({"do_normalize": true}), "image_mean", json!(0.5)),
        ("gemma4", 48, &json!({}), "max_soft_tokens", json!(100)),
        ("gemma4", 48, &json!({}), "rescale_factor", json!(1)),
        ("gemma4", 48, &json!({}), "do_rescale", json!(false)),
        ("idefics3", 64, &json!({}), "resample", json!(0)),
        ("idefics3", 64, &json!({}), "do_resize", json!(false)),
        ("idefics3", 64, &json!({}), "max_image_size", json!({"longest_edge": 364})),
    ] {
        let mut settings = usual.clone();
        read(model_type, side, &[("preprocessor_config.json", settings.clone())]).unwrap();
        settings[key] = value;
        // The newer file comes first.
        let files = [
            ("preprocessor_config.json", usual.clone()),
            ("processor_config.json", json!({"image_processor": settings})),
        ];
        let refusal = read(model_type, side, &files).unwrap_err();
        assert!(refusal.starts_with(&format!("processor_config.json: image_processor.{key}")), "{refusal}");
    }
}

#[test]
fn a_size_past_the_limits_is_refused_from_the_header() {
    let png = |width, height| {
        let mut bytes = Vec::new();
        drop(png::Encoder::new(&mut bytes, width, height).write_header().unwrap());
        bytes
    };
    let patched = |name: &str, mark: &[u8], offset: usize, size: &[u8]| {
        let mut bytes = file(name);
        let at = bytes.windows(mark.len()).position(|window| window == mark).unwrap() + offset;
        bytes[at..][..size.len()].copy_from_slice(size);
        bytes
    };
    assert_eq!(Image::new(png(9248, 6936)).unwrap().size(), Size::new(9248, 6936));
    for bytes in [
        png(8193, 8192),
        png(1, 65_536),
        png(2_000_000_000, 2_000_000_000),
        patched("plain.jpg", &[0xFF, 0xC0], 5, &[0xEE; 4]),
        patched("palette.gif", b"GIF", 6, &[0xEE; 4]),
        patched("lossy.webp", &[0x9D, 0x01, 0x2A], 3, &[0x3F; 4]),
    ] {
        assert!(matches!(Image::new(bytes), Err(Error::TooManyPixels(_))));
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_unless_it_has_every_pixel() {
    for name in names().into_iter().filter(|name| name != "exif-last.png") {
        let bytes = file(&name);
        let whole = decoded(bytes.clone()).unwrap();
        for length in 0..bytes.len() {
            let cut = decoded(&bytes[..length]);
            assert!(cut.is_err() || cut.as_ref() == Ok(&whole), "{name} cut to {length} of {} bytes", bytes.len());
        }
    }
}

#[test]
fn no_changed_byte_makes_a_decoder_panic() {
    for name in names().into_iter().filter(|name| !name.starts_with("exif-") || name.contains('6')) {
        let bytes = file(&name);
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1 << (at % 8);
            let Some(image) = Image::new(changed).ok().filter(|image| image.size().area() < 1 << 16) else { continue };
            let problem = image.decode().err().map(|error| error.to_string()).unwrap_or_default();
            assert!(!problem.contains("its decoder failed"), "{name} at {at}");
        }
    }
}

#[test]
fn what_writers_leave_around_a_jpeg_changes_nothing() {
    let plain = file("plain.jpg");
    let (tables, end) = (plain.windows(2).position(|mark| mark == [0xFF, 0xDB]).unwrap(), plain.len() - 2);
    for (at, extra) in [
        (tables, &[0_u8; 5][..]),
        (tables, b"\xFF\xE1\x00\x10Exif\0\0II*\0junk"),
        (end, &[0; 7]),
        (end, &[0xFF; 7]),
        (plain.len(), b"\0\0\0\x18ftypmp42\xFF\xDA"),
    ] {
        assert_eq!(decoded([&plain[..at], extra, &plain[at..]].concat()), decoded(plain.clone()), "{extra:?}");
    }
}

#[test]
fn only_data_is_taken_and_as_clients_write_it() {
    let image = Image::new(file("lossy.webp")).unwrap();
    let url = image.to_data_url();
    let data = url.strip_prefix("data:image/webp;base64,").unwrap();
    let wrapped: Vec<&str> = data.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap()).collect();
    for spelled in [wrapped.join("\r\n"), data.replace('+', "-").replace('/', "_").replace('=', "")] {
        assert_eq!(Image::from_data_url(&format!("DATA:image/png;name=a;base64,{spelled}")), Ok(image.clone()));
    }
    assert_eq!(Image::from_base64(&url), Ok(image.clone()));
    assert_eq!(serde_json::from_value::<Image>(json!(image)).unwrap(), image);
    for elsewhere in ["https://example.invalid/a,b.png", "file:///a.png", "a.png", "", "é"] {
        assert_eq!(Image::from_data_url(elsewhere), Err(Error::NotData));
    }
    assert_eq!(Image::from_data_url("data:image/png;base64,%%"), Err(Error::Base64));
    assert!(Image::new(b"\0\0\0\x18ftypheic").unwrap_err().to_string().starts_with("the file is HEIC"));
}
