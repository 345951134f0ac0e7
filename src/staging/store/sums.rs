//! The checksums of a part in a bucket, as `Part::sums` holds them.
//!
//! ```text
//! plain:  the CRC-32C of each MiB, in 8 hex digits
//! folded: "f", then the CRC-32C of each 64 digits of the plain form, so one for every 8 MiB
//! ```

use crate::faults;
use crate::s3::to_base64;
use crate::staging::store::records::Part;

const CHUNK_BYTES: u64 = 1 << 20;
const DIGITS: usize = 8;
const FOLDED_CHUNKS: usize = 8;
/// Plain sums take 40 MiB here, and a record is read only up to 64 MiB.
const MAX_UNFOLDED_BYTES: u64 = 5 << 40;
const CRC: crc_fast::CrcAlgorithm = crc_fast::CrcAlgorithm::Crc32Iscsi;

fn sum_of(bytes: &[u8]) -> String {
    format!("{:08x}", crc_fast::crc32_iscsi(bytes))
}

/// The sums of a body that passes by.
#[derive(Default)]
pub struct Sums {
    chunks: Vec<u32>,
    pub len: u64,
    open: Option<crc_fast::Digest>,
}

impl Sums {
    pub fn add(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.len.is_multiple_of(CHUNK_BYTES) {
                self.open = None;
            } else {
                self.chunks.pop();
            }
            let (now, later) = bytes.split_at(bytes.len().min((CHUNK_BYTES - self.len % CHUNK_BYTES) as usize));
            let open = self.open.get_or_insert_with(|| crc_fast::Digest::new(CRC));
            open.update(now);
            self.chunks.push(open.finalize() as u32);
            self.len += now.len() as u64;
            bytes = later;
        }
    }

    /// The CRC-32C of all the bytes, as a header has it.
    pub fn whole(&self) -> String {
        let lens = (0..self.len).step_by(CHUNK_BYTES as usize).map(|start| CHUNK_BYTES.min(self.len - start));
        let sums = self.chunks.iter().zip(lens);
        let crc = sums.fold(0, |crc, (sum, len)| crc_fast::checksum_combine(CRC, crc, (*sum).into(), len));
        to_base64(&(crc as u32).to_be_bytes())
    }

    pub fn plain(&self) -> String {
        self.chunks.iter().map(|sum| format!("{sum:08x}")).collect()
    }
}

/// The parts of one object, with sums that fit in its record.
pub fn fit_in_record(mut parts: Vec<Part>) -> Vec<Part> {
    if parts.iter().map(|part| part.size).sum::<u64>() > MAX_UNFOLDED_BYTES || faults::is_on("fold_sums") {
        for part in parts.iter_mut().filter(|part| !part.sums.is_empty() && !is_folded(part)) {
            let folded = part.sums.as_bytes().chunks(FOLDED_CHUNKS * DIGITS).map(sum_of);
            part.sums = std::iter::once("f".to_owned()).chain(folded).collect();
        }
    }
    parts
}

fn is_folded(part: &Part) -> bool {
    part.sums.len() % DIGITS == 1
}

/// How many bytes one sum covers. A reader holds that much until it has passed.
pub fn span_bytes(part: &Part) -> u64 {
    if is_folded(part) { FOLDED_CHUNKS as u64 * CHUNK_BYTES } else { CHUNK_BYTES }
}

/// Whether these are the bytes of the span that begins at `start`.
pub fn matches(part: &Part, start: u64, bytes: &[u8]) -> bool {
    let plain: String = bytes.chunks(CHUNK_BYTES as usize).map(sum_of).collect();
    let (mark, sum) = if is_folded(part) { (1, sum_of(plain.as_bytes())) } else { (0, plain) };
    let at = mark + DIGITS * (start / span_bytes(part)) as usize;
    part.sums.get(at..at + DIGITS) == Some(&sum)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::s3::{MAX_PART_BYTES, MAX_PARTS};

    fn part(size: u64, sums: &str) -> Part {
        Part {
            label: None,
            number: 1,
            size,
            etag: String::new(),
            checksum: None,
            data: String::new(),
            sums: sums.to_owned(),
        }
    }

    #[test]
    fn both_forms_keep_their_bytes() {
        for sums in ["e3069283", "f9e39aff2"] {
            assert!(matches(&part(9, sums), 0, b"123456789") && !matches(&part(9, sums), 0, b"123456780"), "{sums}");
        }
    }

    #[test]
    fn the_sums_of_the_largest_object_fit_in_a_record() {
        let limit = |endpoint: &str| crate::origin::max_object_bytes(&endpoint.parse().unwrap());
        assert_eq!([limit("https://s3.eu-west-1.amazonaws.com"), limit("http://minio:9000")], [50_000 << 30, 5 << 40]);
        let largest = part(MAX_PART_BYTES, &"0".repeat(DIGITS * (MAX_PART_BYTES / CHUNK_BYTES) as usize));
        assert_eq!(fit_in_record(vec![largest.clone(); 1024])[0], largest);
        let folded = fit_in_record(vec![largest; 1025]).remove(0);
        assert!((folded.sums.len() + 1024) * (MAX_PARTS as usize) < 64 << 20);
    }
}
