//! Reading and writing S3's XML documents.

use std::ops::Range;

use bytes::Bytes;
use quick_xml::events::Event;

use crate::s3::date;
use crate::s3::error::{MESSAGE_PREFIX, S3Error};

pub const DECLARATION: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// S3's own requests nest three deep.
const MAX_DEPTH: usize = 32;
/// Ten thousand parts with every field.
const MAX_ELEMENTS: usize = 200_000;
/// The longest key, with every byte escaped, takes less than half of it.
const MAX_ENTRY_BYTES: u64 = 16 << 10;

/// A document in S3's namespace. `content` is XML.
pub fn document(root: &str, content: &str) -> String {
    format!("{DECLARATION}<{root} xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">{content}</{root}>")
}

pub fn element(name: &str, text: &str) -> String {
    format!("<{name}>{}</{name}>", escaped(text))
}

/// A bare carriage return would be read back as a line feed.
pub fn escaped(text: &str) -> String {
    quick_xml::escape::escape(text).replace('\r', "&#13;")
}

/// Refuses a client's document that would cost far more to read than its size, or has over `max_entries` elements
/// called `entry`. It looks only as far as the document is well formed, which is as far as any reader here gets.
pub fn check_bounds(document: &[u8], entry: &str, max_entries: usize) -> Result<(), S3Error> {
    let mut reader = quick_xml::Reader::from_reader(document);
    let (mut depth, mut elements, mut entries) = (0usize, 0, 0);
    // The depth and the offset at which the open entry began.
    let mut open = None;
    let excess = loop {
        match reader.read_event() {
            Ok(Event::Start(tag)) => {
                (depth, elements) = (depth + 1, elements + 1);
                if tag.local_name().as_ref() == entry.as_bytes() {
                    entries += 1;
                    open.get_or_insert((depth, reader.buffer_position()));
                }
            }
            Ok(Event::Empty(_)) => elements += 1,
            Ok(Event::End(_)) => depth = depth.saturating_sub(1),
            Ok(Event::Eof) | Err(_) => return Ok(()),
            Ok(_) => {}
        }
        open = open.filter(|(at_depth, _)| *at_depth <= depth);
        if open.is_some_and(|(_, start)| reader.buffer_position() - start > MAX_ENTRY_BYTES) {
            break format!("{MAX_ENTRY_BYTES} bytes in one {entry}");
        } else if depth > MAX_DEPTH {
            break format!("{MAX_DEPTH} levels");
        } else if elements > MAX_ELEMENTS {
            break format!("{MAX_ELEMENTS} elements");
        } else if entries > max_entries {
            break format!("{max_entries} {entry} elements");
        }
    };
    Err(S3Error::bad_request("MalformedXML", format!("The document has more than {excess}.")))
}

/// Whether the document's root is `<Error>`. A store that keeps a slow call alive sends spaces before it.
pub fn is_error(document: &[u8]) -> bool {
    let mut reader = quick_xml::Reader::from_reader(document);
    loop {
        match reader.read_event() {
            Ok(Event::Start(root)) => return root.local_name().as_ref() == b"Error",
            Ok(Event::Eof) | Err(_) => return false,
            Ok(_) => {}
        }
    }
}

/// Where each element called `name` lies, with its tags, as far as the document is well formed.
pub fn elements<'a>(document: &'a [u8], name: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    // The reader skips the mark, and leaves it out of its positions.
    let skipped = if document.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    let mut reader = quick_xml::Reader::from_reader(document);
    std::iter::from_fn(move || {
        loop {
            let start = skipped + reader.buffer_position() as usize;
            match reader.read_event().ok()? {
                Event::Start(tag) if tag.local_name().as_ref() == name.as_bytes() => {
                    reader.read_to_end(tag.name()).ok()?;
                    return Some(start..skipped + reader.buffer_position() as usize);
                }
                Event::Eof => return None,
                _ => {}
            }
        }
    })
}

/// The name and the place of each child of the root.
pub fn children(document: &[u8]) -> Option<Vec<(String, Range<usize>)>> {
    // The reader leaves a byte order mark out of its positions.
    let skipped = memchr::memchr(b'<', document)?;
    let mut reader = quick_xml::Reader::from_reader(&document[skipped..]);
    while !matches!(reader.read_event().ok().filter(|event| *event != Event::Eof)?, Event::Start(_)) {}
    let mut found = Vec::new();
    loop {
        let start = skipped + reader.buffer_position() as usize;
        let tag = match reader.read_event().ok()? {
            Event::Start(tag) => reader.read_to_end(tag.name()).ok().and(Some(tag))?,
            Event::Empty(tag) => tag,
            Event::End(_) => return Some(found),
            Event::Eof => return None,
            _ => continue,
        };
        let name = String::from_utf8_lossy(tag.local_name().as_ref()).into_owned();
        found.push((name, start..skipped + reader.buffer_position() as usize));
    }
}

/// The document with other text at these places, which come in order.
pub fn spliced(document: &[u8], changes: impl IntoIterator<Item = (Range<usize>, Vec<u8>)>) -> Bytes {
    let (mut changed, mut copied) = (Vec::with_capacity(document.len()), 0);
    for (place, replacement) in changes {
        changed.extend_from_slice(document.get(copied..place.start).unwrap_or_default());
        changed.extend_from_slice(&replacement);
        copied = place.end;
    }
    changed.extend_from_slice(&document[copied..]);
    changed.into()
}

/// The exact text of each element called `name`, at any depth; `None` if the document is not well formed.
pub fn texts(document: &[u8], name: &str) -> Option<Vec<String>> {
    let mut reader = quick_xml::Reader::from_reader(document);
    let (mut found, mut open, mut depth) = (Vec::new(), None::<String>, 0);
    loop {
        let event = reader.read_event().ok()?;
        depth += i64::from(matches!(event, Event::Start(_))) - i64::from(matches!(event, Event::End(_)));
        match (event, &mut open) {
            (Event::Start(tag), None) if tag.local_name().as_ref() == name.as_bytes() => open = Some(String::new()),

            (Event::End(_), Some(_)) => found.extend(open.take()),
            (Event::Start(_) | Event::Eof, Some(_)) => return None,
            (Event::Eof, None) => return (depth == 0).then_some(found),
            (event, Some(open)) => push_text(open, event)?,
            _ => {}
        }
    }
}

fn push_text(text: &mut String, event: Event<'_>) -> Option<()> {
    match event {
        Event::Text(piece) => text.push_str(&piece.xml10_content().ok()?),
        Event::CData(piece) => text.push_str(&piece.xml10_content().ok()?),
        Event::GeneralRef(entity) => {
            text.push_str(&quick_xml::escape::unescape(&format!("&{};", entity.decode().ok()?)).ok()?)
        }
        _ => {}
    }
    Some(())
}

/// A store's reply as aws-sdk-s3 can read it; `None` for an error, or unless it is well formed or empty.
///
/// The SDK takes a document that breaks off for a whole one, and skips CDATA. It refuses another name for the root, an
/// empty document or number, and an odd date, even one that nobody reads.
pub fn normalized(document: &[u8], root: &str) -> Option<String> {
    let is_plain = |name: &&str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let mut reader = quick_xml::Reader::from_reader(document);
    // `open` holds where each unclosed element begins in `whole`, and its name.
    let (mut whole, mut text, mut open) = (String::new(), String::new(), Vec::new());
    loop {
        match reader.read_event().ok()? {
            Event::Start(tag) => {
                let name = match str::from_utf8(tag.local_name().into_inner()).ok().filter(is_plain)? {
                    name if !open.is_empty() => name,
                    name if name == "Error" || !whole.is_empty() => return None,
                    _ => root,
                };
                open.push((whole.len(), name.to_owned()));
                whole.extend(["<", name, ">"]);
                text.clear();
            }
            Event::End(_) => {
                let ((start, name), text) = (open.pop()?, std::mem::take(&mut text));
                let is_odd_date = || date::parse_iso(&text).is_none();
                match name.as_str() {
                    "LastModified" | "Initiated" | "RestoreExpiryDate" if is_odd_date() => whole.truncate(start),
                    "MaxKeys"
                    | "KeyCount"
                    | "MaxParts"
                    | "PartNumberMarker"
                    | "NextPartNumberMarker"
                    | "MaxUploads"
                        if text.trim().is_empty() =>
                    {
                        whole.truncate(start)
                    }
                    // Of a lifecycle rule's date, it only matters that there is one.
                    "Date" => whole.push_str("1970-01-01T00:00:00Z</Date>"),
                    _ => {
                        for c in text.chars() {
                            match c {
                                '\0'..' ' | '&' | '<' | '>' | '\u{fffe}' | '\u{ffff}' => {
                                    whole.push_str(&format!("&#{};", u32::from(c)))
                                }
                                c => whole.push(c),
                            }
                        }
                        whole.extend(["</", &name, ">"]);
                    }
                }
            }
            Event::Eof if !open.is_empty() || !text.trim().is_empty() => return None,
            Event::Eof => return Some(if whole.is_empty() { format!("<{root}/>") } else { whole }),
            event => push_text(&mut text, event)?,
        }
    }
}

/// The text of the first element called `name`.
pub fn text(document: &[u8], name: &str) -> Option<String> {
    texts(document, name)?.into_iter().next()
}

/// The message of an error document, as a part of another sentence.
pub fn error_message(document: &[u8]) -> String {
    text(document, "Message").unwrap_or_default().trim_start_matches(MESSAGE_PREFIX).trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_keep_spaces_and_resolve_entities() {
        let document = b"<Delete><Object><Key> a&amp;b&#13; </Key></Object><s3:Key><![CDATA[<c>]]></s3:Key></Delete>";
        assert_eq!(texts(document, "Key").unwrap(), [" a&b\r ", "<c>"]);
        assert_eq!(texts(b"<Delete><Key>a", "Key"), None);
        assert_eq!(texts(b"<Delete><Key>a</Key>", "Key"), None);
    }
}
