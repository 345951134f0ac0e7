//! The small object that stands at the real key until the data has moved.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, header};

use crate::s3::{HeadersExt, Query, S3Error, STANDARD, headers, number};
use crate::staging::guard::Guard;
use crate::staging::store::{Record, WriteId};

/// One odd size, by which a listing shows what may be a pointer.
pub const POINTER_BYTES: u64 = 613;
pub const POINTER_HEADER: HeaderName = HeaderName::from_static("x-amz-meta-nearside-pending");

/// Enough for a person to find the object by.
const KEY_HINT_BYTES: usize = 48;

/// Only nearside may make an object look like a pointer.
pub fn refuse_reserved(name: &str) -> Result<(), S3Error> {
    if name.trim().eq_ignore_ascii_case(POINTER_HEADER.as_str()) {
        return Err(S3Error::bad_request("InvalidArgument", format!("The name {POINTER_HEADER} is reserved.")));
    }
    Ok(())
}

/// What a pointer's header says. It counts for nothing until the write's record confirms it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub id: WriteId,
    pub stage: String,
    pub size: u64,
    pub etag: String,
    pub storage_class: Option<String>,
    /// The end of `bucket/key`, for when the pointer turns up somewhere else.
    pub key_hint: String,
}

impl Pointer {
    pub fn new(record: &Record, stage: &str) -> Self {
        let path = format!("{}/{}", record.to.bucket, record.to.key);
        Self {
            id: record.id.clone(),
            stage: record.stage.as_deref().unwrap_or(stage).to_owned(),
            size: record.size,
            etag: record.etag.clone(),
            storage_class: record.to.header(headers::STORAGE_CLASS.as_str()).map(str::to_owned),
            key_hint: path[path.ceil_char_boundary(path.len().saturating_sub(KEY_HINT_BYTES))..].to_owned(),
        }
    }

    /// Whether the reply to a HEAD shows a pointer, of whatever format version. An object of another size that has
    /// the header got it from a tool that copies metadata, and is an ordinary one.
    pub fn is_in(head: &HeaderMap) -> bool {
        head.contains_key(POINTER_HEADER) && head.number(header::CONTENT_LENGTH) == Some(POINTER_BYTES)
    }

    pub fn in_head(head: &HeaderMap) -> Option<Self> {
        let fields = Query::parse(head.text(POINTER_HEADER)?)
            .ok()
            .filter(|fields| fields.get("v") == Some("1") && Self::is_in(head))?;
        Some(Self {
            id: WriteId::parse(fields.get("id")?)?,
            stage: fields.get("stage")?.to_owned(),
            size: number(fields.get("size")?)?,
            etag: format!("\"{}\"", fields.get("etag")?),
            storage_class: fields.get("class").map(str::to_owned),
            key_hint: fields.get("key")?.to_owned(),
        })
    }

    pub fn header_value(&self) -> String {
        let mut fields = Query::default();
        fields.push("v", "1");
        fields.push("id", self.id.to_string());
        fields.push("stage", &self.stage);
        fields.push("size", self.size.to_string());
        fields.push("etag", self.etag.trim_matches('"'));
        fields.push("key", &self.key_hint);
        self.storage_class.iter().for_each(|class| fields.push("class", class));
        fields.canonical()
    }

    /// The most that the header can add to an object's metadata.
    pub fn max_header_bytes(stage: &str) -> usize {
        256 + 3 * (KEY_HINT_BYTES + stage.len())
    }

    /// Unique to the write, and so is its ETag. A mover knows it by that too, so the words are part of the format.
    pub fn body(&self) -> Bytes {
        let mut text = format!(
            "This is not your data. It is a pointer that nearside, an S3 proxy, has put here while the data is on its \
             way.\nRead this key through nearside, or run `nearside flush` and read it again. Do not copy or rename \
             it.\n\nwrite: {}\nsize: {}\nstage: {}\n",
            self.id, self.size, self.stage
        )
        .into_bytes();
        text.resize(POINTER_BYTES as usize - 1, b' ');
        text.push(b'\n');
        text.into()
    }
}

impl Record {
    /// The headers of the commit.
    pub fn pointer_headers(&self, pointer: &Pointer) -> HeaderMap {
        let mut headers =
            headers::filtered(&self.to.header_map(), |name| !name.as_str().starts_with("x-amz-checksum-"));
        headers.set(POINTER_HEADER, pointer.header_value());
        self.guard.apply(&mut headers);
        headers
    }

    /// Turns the headers of a reply about the pointer into those that the object will have, checksums aside.
    pub fn present(&self, about_pointer: &HeaderMap) -> HeaderMap {
        const TAG_COUNT: &str = "x-amz-tagging-count";
        let mut headers = headers::filtered(about_pointer, |name| {
            !name.as_str().starts_with("x-amz-checksum-")
                && ![POINTER_HEADER, headers::STORAGE_CLASS, headers::VERSION_ID].contains(name)
        });
        headers.set(header::ETAG, &self.etag);
        if let Some(class) = self.to.header(headers::STORAGE_CLASS.as_str()).filter(|class| *class != STANDARD) {
            headers.set(headers::STORAGE_CLASS, class);
        }
        match headers.number(TAG_COUNT).filter(|_| self.guard == Guard::Policy) {
            Some(count @ 2..) => headers.set(TAG_COUNT, (count - 1).to_string()),
            Some(_) => drop(headers.remove(TAG_COUNT)),
            None => {}
        }
        headers
    }

    pub fn checksum_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(checksum) = &self.checksum {
            headers.set(checksum.algorithm.header(), &checksum.value);
            headers.set("x-amz-checksum-type", checksum.kind());
        }
        headers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        let stored = "class=STANDARD_IA&etag=abc-2&id=0123456789abcdef0123456789abcdef.aaaaaaaaaaaaaaaaaaaaaaaa\
            &key=b%2Fk&size=9000000&stage=s3%3A%2F%2Fnear%2F&v=1";
        let mut head = HeaderMap::new();
        head.set(POINTER_HEADER, stored);
        head.set(header::CONTENT_LENGTH, "613");
        let pointer = Pointer::in_head(&head).unwrap();
        assert_eq!(
            (pointer.stage.as_str(), pointer.size, pointer.etag.as_str()),
            ("s3://near/", 9_000_000, "\"abc-2\"")
        );
        assert_eq!(pointer.header_value(), stored);
        assert_eq!(pointer.body().len(), 613);
        assert_eq!(crate::s3::multipart::etag_of_bytes(&pointer.body()), "\"c21cae61bc43047eaaa803005cf54512\"");
        head.set(header::CONTENT_LENGTH, "614");
        assert_eq!(Pointer::in_head(&head), None);
    }
}
