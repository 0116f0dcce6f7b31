//! What is refused, and what is taken however large it is.

use std::io::ErrorKind;
use std::net::TcpListener;

use serde_json::{Value, json};
use verbatim::Image;

use super::{
    CHAT, GEMMA, QWEN, Seer, about, ask, file, metric, part, path_of, pictures, refusal, stripes, text, user, with,
};
use crate::support::assert_mentions;

/// With a sound header, and too few pixels after it.
fn cut_short(image: &Image) -> Image {
    Image::new(&image.bytes()[..60]).unwrap()
}

#[test]
fn nothing_is_fetched_or_opened_and_a_refusal_names_the_image() {
    let (server, good) = (Seer::new(QWEN).serve(&[]), file("rgb.png"));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}/a.png", listener.local_addr().unwrap());
    let path = path_of("rgb.png").canonicalize().unwrap().display().to_string();
    let url = |url: &str| json!({"type": "image_url", "image_url": {"url": url}});
    let huge = "data:image/gif;base64,R0lGODlh7u7u7oAAAAAAAP///ywAAAAAAQABAAACAUwAOw==";
    let unshrunk =
        json!({"type": "image", "image": stripes(600, 600, 1), "transformations": {"oversized_image": "error"}});
    for (bad, field, cause) in [
        (url(&address), "image_url.url", "send the image's bytes"),
        (url(&path), "image_url.url", "send the image's bytes"),
        (url(&format!("file://{path}")), "image_url.url", "send the image's bytes"),
        (json!({"type": "image", "source": {"type": "url", "url": address}}), "source.type", "send base64 bytes"),
        (json!({"type": "input_image", "file_id": "file-1"}), "file_id", "send the bytes"),
        (url("data:image/png;base64,!"), "image_url.url", "not valid base64"),
        (url("data:image/png;base64,JVBERi0xLjc="), "image_url.url", "is a PDF"),
        (url(huge), "image_url.url", "is 61166 x 61166"),
        (part(&cut_short(&good)), "image_url.url", "PNG is damaged"),
        (part(&stripes(1, 300, 1)), "image_url.url", "200 times"),
        (unshrunk, "image", "may not be shrunk to the 512 x 512"),
        (json!({"type": "input_image", "image_url": good, "detail": "fine"}), "detail", "must be auto"),
        (json!({"type": "image_url"}), "image_url", "is required"),
    ] {
        let message = refusal(&server, CHAT, &ask([user([part(&good), bad]), user([text("Well?")])]));
        assert!(message.starts_with(&format!("messages[0].content[1].{field}: ")), "{message}");
        assert_mentions(&message, cause);
    }
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    let system = with(&user([part(&good)]), json!({"role": "system"}));
    assert_mentions(&refusal(&server, CHAT, &ask([system, user([text("hi")])])), "images from users and tools");
    let sound = json!({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}});
    assert_mentions(&refusal(&server, CHAT, &ask([user([sound])])), "takes text and images only");
}

#[test]
fn a_model_without_its_tower_or_with_unfit_settings_says_that_it_takes_text_only() {
    let seer = Seer::new(QWEN);
    let modalities = |server: &crate::support::Server| {
        serde_json::from_str::<Value>(&server.exchange("GET", "/v1/models", "").1).unwrap()["data"][0]["input_modalities"].take()
    };
    assert_eq!(modalities(&seer.serve(&[])), json!(["text", "image"]));
    let unloaded = seer.serve(&["--no-images"]);
    seer.save(&format!("{QWEN}/preprocessor_config.json"), r#"{"patch_size": 16, "image_mean": 0.4}"#);
    for server in [unloaded, seer.serve(&[])] {
        assert_eq!(modalities(&server), json!(["text"]));
        assert_mentions(&refusal(&server, CHAT, &about(&file("rgb.png"))), "this model takes text only");
    }
}

/// Six photos take 900 MB once they are decoded, and their request is over the limit that text has.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs /proc")]
fn large_photos_do_not_exhaust_memory() {
    let server = Seer::new(GEMMA).serve(&["--context", "1024"]);
    let peak = || metric(&server, "verbatim:peak_resident_bytes");
    let (before, photos) = (peak(), Vec::from_iter((1..=6).map(|pattern| stripes(8200, 6100, pattern))));

    // The context is checked first, so these are never found to be damaged.
    let too_many = ask([user(vec![part(&cut_short(&photos[0])); 100])]);
    assert_mentions(&refusal(&server, CHAT, &too_many), "maximum context length is 1024");
    let parts = photos.iter().map(|photo| format!(r#"{{"type": "image", "image": "{}"}}"#, photo.to_data_url()));
    let body = format!(
        r#"{{"max_tokens": 1, "messages": [{{"role": "user", "content": [{}]}}]}}"#,
        Vec::from_iter(parts).join(",")
    );
    assert!(body.len() > 32 << 20);
    assert_eq!(server.exchange("POST", CHAT, &body).0, 200);
    assert!(peak() - before < 500e6, "it grew by {}", peak() - before);
}

#[test]
fn a_request_may_have_hundreds_of_images_and_no_more_than_its_limit() {
    let server = Seer::new(QWEN).serve(&[]);
    let album = |count: usize| ask([user((0..count).map(|index| part(&stripes(8, 8, index as u8))))]);
    assert_eq!(pictures(&server.post(CHAT, &album(120))).len(), 120);
    assert_eq!(
        refusal(&server, CHAT, &album(1501)),
        "messages[0].content[1500].image_url.url: a request may have 1500 images"
    );
}
