//! An image part, in the form of any API. Only its bytes are taken: no URL is fetched, and no path is opened.

use verbatim_image::{Detail, Image};

use super::{Fields, Node};
use crate::Result;

/// The image of a part of one of these types: `image`, `image_url` or `input_image`.
pub(super) fn read(part: &mut Fields) -> Result<(Image, Detail)> {
    let mut detail = detail(part)?;
    let image = if let Some(source) = part.node("source") {
        let mut source = source.open()?;
        if source.type_name() != "base64" {
            return Err(source.invalid_type("is not supported: nothing is fetched or stored, so send base64 bytes"));
        }
        decode(&source.required_node("data")?, Image::from_base64)?
    } else if let Some(given) = part.node("image_url") {
        if given.is_object() {
            let mut holder = given.open()?;
            detail = self::detail(&mut holder)?.or(detail);
            decode(&holder.required_node("url")?, Image::from_data_url)?
        } else {
            decode(&given, Image::from_data_url)?
        }
    } else if let Some(given) = part.node("image").or_else(|| part.node("url")) {
        // As in transformers' conversations.
        decode(&given, Image::from_data_url)?
    } else if part.node("file_id").is_some() {
        return Err(part.invalid("file_id", "is not supported: nothing is stored, so send the bytes in a data: URL"));
    } else {
        return Err(part.invalid(if part.type_name() == "image" { "source" } else { "image_url" }, "is required"));
    };
    if let Some(mut transformations) = part.object("transformations")? {
        match transformations.take::<String>("oversized_image")?.as_deref() {
            None | Some("downsize") => {}
            Some("error") => detail = Some(Detail::Unshrunk),
            Some(_) => return Err(transformations.invalid("oversized_image", "must be downsize or error")),
        }
    }
    Ok((image, detail.unwrap_or_default()))
}

fn detail(holder: &mut Fields) -> Result<Option<Detail>> {
    match holder.take::<String>("detail")?.as_deref() {
        None => Ok(None),
        Some("auto" | "high" | "original") => Ok(Some(Detail::Auto)),
        Some("low") => Ok(Some(Detail::Low)),
        Some(_) => Err(holder.invalid("detail", "must be auto, low, high or original")),
    }
}

fn decode(node: &Node, read: fn(&str) -> verbatim_image::Result<Image>) -> Result<Image> {
    Ok(read(&node.bulk()?).map_err(|error| node.invalid(error))?.named(node.path()))
}
