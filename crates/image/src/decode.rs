//! The four formats. Of an animation, only the first frame is read. Colour profiles and gamma are passed over, as they
//! are when models are trained.

use std::io::Cursor;
use std::num::NonZeroU64;
use std::panic::{UnwindSafe, catch_unwind};

use image_webp::WebPDecoder;
use zune_core::bytestream::ZCursor;
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;
use zune_jpeg::JpegDecoder;

use crate::orientation::Orientation;
use crate::{Error, MAX_PIXELS, MAX_SIDE, Pixels, Result, Size};

/// Of one block of metadata.
const MAX_METADATA_BYTES: usize = 16 << 20;
const PNG_SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
const RGBA: usize = 4;

type Decoded<T> = Result<T, Box<dyn std::error::Error>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Png,
    Jpeg,
    WebP,
    Gif,
}

/// What is known of a file before it is decoded.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Header {
    pub(crate) stored_size: Size,
    pub(crate) orientation: Orientation,
}

impl Header {
    fn new(width: usize, height: usize, exif: Option<&[u8]>) -> Self {
        Self {
            stored_size: Size::new(width, height),
            orientation: exif.map(Orientation::from_exif).unwrap_or_default(),
        }
    }
}

impl Format {
    /// By the first bytes, since the type that a client declares is often wrong.
    pub(crate) fn of(file: &[u8]) -> Result<Self> {
        let has = |at: usize, mark: &[u8]| file.get(at..).is_some_and(|rest| rest.starts_with(mark));
        Err(Error::Format(match file {
            _ if has(0, PNG_SIGNATURE) => return Ok(Self::Png),
            [0xFF, 0xD8, 0xFF, ..] => return Ok(Self::Jpeg),
            _ if has(0, b"RIFF") && has(8, b"WEBP") => return Ok(Self::WebP),
            _ if has(0, b"GIF8") => return Ok(Self::Gif),
            [] => "empty",
            _ if has(4, b"ftyp") => "HEIC, AVIF or a video",
            _ if has(0, b"%PDF") => "a PDF",
            _ if has(0, b"II*\0") || has(0, b"MM\0*") => "a TIFF",
            _ if has(0, b"BM") => "a BMP",
            _ if file.trim_ascii_start().starts_with(b"<") => "SVG or other markup",
            _ => "of no known format",
        }))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Png => "PNG",
            Self::Jpeg => "JPEG",
            Self::WebP => "WebP",
            Self::Gif => "GIF",
        }
    }

    pub(crate) fn media_type(self) -> String {
        format!("image/{}", self.name().to_ascii_lowercase())
    }

    /// Takes no memory for pixels, and refuses a size past the limits.
    pub(crate) fn header(self, file: &[u8]) -> Result<Header> {
        let header = self.attempt(|| match self {
            Self::Png => png_header(file),
            Self::Jpeg => jpeg_header(file),
            Self::WebP => webp_header(file),
            Self::Gif => open_gif(file).map(|(_, size)| Header::new(size.width, size.height, None)),
        })?;
        match header.stored_size {
            Size { width: 0, .. } | Size { height: 0, .. } => Err(self.damaged("it has no pixels")),
            size if size.width.max(size.height) > MAX_SIDE || size.area() > MAX_PIXELS => {
                Err(Error::TooManyPixels(header.orientation.displayed_size(size)))
            }
            _ => Ok(header),
        }
    }

    /// The pixels as they are stored. `size` is from the file's [header](Self::header).
    pub(crate) fn decode(self, file: &[u8], size: Size) -> Result<Pixels> {
        self.attempt(|| {
            let (channels, samples) = match self {
                Self::Png => decode_png(file, size)?,
                Self::Jpeg => decode_jpeg(file)?,
                Self::WebP => decode_webp(file, size)?,
                Self::Gif => (RGBA, decode_gif(file)?),
            };
            Ok(Pixels::from_samples(size, channels, samples))
        })
    }

    /// A decoder that panics has met a damaged file too.
    fn attempt<T>(self, read: impl FnOnce() -> Decoded<T> + UnwindSafe) -> Result<T> {
        catch_unwind(read).unwrap_or_else(|_| Err("its decoder failed".into())).map_err(|cause| self.damaged(cause))
    }

    fn damaged(self, cause: impl ToString) -> Error {
        Error::Damaged { format: self.name(), cause: cause.to_string().trim().trim_matches('"').to_owned() }
    }
}

fn open_png(file: &[u8]) -> png::Decoder<Cursor<&[u8]>> {
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    decoder.set_transformations(png::Transformations::EXPAND | png::Transformations::STRIP_16);
    decoder
}

fn png_header(file: &[u8]) -> Decoded<Header> {
    let (width, height) = open_png(file).read_header_info()?.size();
    Ok(Header::new(width as usize, height as usize, png_exif(file)))
}

/// The chunk may come after the pixels, where the decoder would find it only by inflating them.
fn png_exif(file: &[u8]) -> Option<&[u8]> {
    const CHECKSUM_BYTES: usize = 4;
    let mut rest = file.strip_prefix(PNG_SIGNATURE)?;
    loop {
        let (length, after_length) = rest.split_first_chunk::<4>()?;
        let (kind, after_kind) = after_length.split_first_chunk::<4>()?;
        let (data, after_data) = after_kind.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        match kind {
            b"eXIf" => return Some(data).filter(|data| data.len() <= MAX_METADATA_BYTES),
            b"IEND" => return None,
            _ => rest = after_data.get(CHECKSUM_BYTES..)?,
        }
    }
}

fn decode_png(file: &[u8], size: Size) -> Decoded<(usize, Vec<u8>)> {
    let mut reader = open_png(file).read_info()?;
    let channels = reader.output_color_type().0.samples();
    let mut samples = vec![0; size.area() * channels];
    let frame = reader.next_frame(&mut samples)?;
    if Size::new(frame.width as usize, frame.height as usize) != size {
        return Err("its first frame does not fill it".into());
    }
    Ok((channels, samples))
}

/// The crate is built without its vector code. Another crate in a program may turn that on, so the options turn it off.
fn open_jpeg(file: &[u8]) -> Decoded<JpegDecoder<ZCursor<&[u8]>>> {
    let options = DecoderOptions::default().set_use_unsafe(false).set_max_width(MAX_SIDE).set_max_height(MAX_SIDE);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options.set_strict_mode(false));
    decoder.decode_headers()?;
    Ok(decoder)
}

fn jpeg_header(file: &[u8]) -> Decoded<Header> {
    let decoder = open_jpeg(file)?;
    let (width, height) = decoder.dimensions().ok_or("it has no size")?;
    Ok(Header::new(width, height, decoder.exif().map(Vec::as_slice)))
}

/// Cameras leave stray bytes between headers, so those are read leniently. The scans are read strictly, since the
/// decoder would otherwise paint grey from the first fault on.
fn decode_jpeg(file: &[u8]) -> Decoded<(usize, Vec<u8>)> {
    let mut decoder = open_jpeg(file)?;
    let is_grey = decoder.input_colorspace() == Some(ColorSpace::Luma);
    let colours = if is_grey { ColorSpace::Luma } else { ColorSpace::RGB };
    decoder.set_options(decoder.options().set_strict_mode(true).jpeg_set_out_colorspace(colours));
    Ok((colours.num_components(), decoder.decode()?))
}

/// EXIF data comes last, so a file that is cut short might still decode, and lie on its side.
fn webp_header(file: &[u8]) -> Decoded<Header> {
    let (stated_length, contents) = file["RIFF".len()..].split_first_chunk().ok_or("it has no length")?;
    if contents.len() < u32::from_le_bytes(*stated_length) as usize {
        return Err("it is cut short".into());
    }
    let mut decoder = WebPDecoder::new(Cursor::new(file))?;
    decoder.set_memory_limit(MAX_METADATA_BYTES);
    let (width, height) = decoder.dimensions();
    Ok(Header::new(width as usize, height as usize, decoder.exif_metadata().ok().flatten().as_deref()))
}

fn decode_webp(file: &[u8], size: Size) -> Decoded<(usize, Vec<u8>)> {
    let mut decoder = WebPDecoder::new(Cursor::new(file))?;
    let channels = 3 + usize::from(decoder.has_alpha());
    let mut samples = vec![0; size.area() * channels];
    decoder.read_image(&mut samples)?;
    Ok((channels, samples))
}

/// A decoder at the first frame, and the size of the canvas, which grows if that frame reaches beyond it.
fn open_gif(file: &[u8]) -> Decoded<(gif::Decoder<&[u8]>, Size)> {
    const MAX_FRAME_BYTES: NonZeroU64 = NonZeroU64::new((MAX_PIXELS * RGBA) as u64).unwrap();
    let mut options = gif::DecodeOptions::new();
    options.set_color_output(gif::ColorOutput::RGBA);
    options.set_memory_limit(gif::MemoryLimit::Bytes(MAX_FRAME_BYTES));
    let mut decoder = options.read_info(file)?;
    let (width, height) = (usize::from(decoder.width()), usize::from(decoder.height()));
    let frame = decoder.next_frame_info()?.ok_or("it has no frame")?;
    let right = usize::from(frame.left) + usize::from(frame.width);
    let bottom = usize::from(frame.top) + usize::from(frame.height);
    Ok((decoder, Size::new(width.max(right), height.max(bottom))))
}

/// What the frame leaves uncovered is transparent, as in a browser.
fn decode_gif(file: &[u8]) -> Decoded<Vec<u8>> {
    let (mut decoder, size) = open_gif(file)?;
    let frame = decoder.current_frame_info().ok_or("it has no frame")?;
    let [left, top, width] = [frame.left, frame.top, frame.width].map(usize::from);
    let mut samples = vec![0; decoder.buffer_size()];
    if samples.is_empty() {
        return Err("its first frame has no pixels".into());
    }
    decoder.read_into_buffer(&mut samples)?;
    let mut canvas = vec![0; size.area() * RGBA];
    for (row, drawn) in canvas.chunks_exact_mut(size.width * RGBA).skip(top).zip(samples.chunks_exact(width * RGBA)) {
        row[left * RGBA..][..drawn.len()].copy_from_slice(drawn);
    }
    Ok(canvas)
}
