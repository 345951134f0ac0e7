//! Reading a settings file as people save it, and saying where it is wrong.

use std::io::Read;
use std::path::Path;

use anyhow::Context;

use crate::config::values::Size;

const MAX_FILE: Size = Size(16 << 20);

/// Reads UTF-8, or UTF-16 with a byte-order mark, as Windows editors and PowerShell write it.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    read_text_within(path, MAX_FILE)
}

pub fn read_text_within(path: &Path, limit: Size) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(limit.0 + 1).read_to_end(&mut bytes));
    read.with_context(|| path.display().to_string())?;
    anyhow::ensure!(bytes.len() as u64 <= limit.0, "{} is larger than {} MiB", path.display(), limit.0 >> 20);
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    anyhow::ensure!(!is_malformed, "{} is not text in UTF-8; save it in that encoding", path.display());
    Ok(text.into_owned())
}

/// Something wrong at a byte offset of the file.
pub struct Fault {
    pub at: Option<usize>,
    pub message: String,
}

impl Fault {
    pub fn describe(&self, text: &str, file: &Path) -> String {
        let index = self.at.map(|at| text.bytes().take(at).filter(|&byte| byte == b'\n').count());
        let line = index.map(|index| format!(":{}", index + 1)).unwrap_or_default();
        let pasted = index.and_then(|index| text.lines().nth(index)?.split('#').next()?.chars().find_map(lookalike));
        let hint = pasted.map(|what| format!("; the line has {what}; type a plain one")).unwrap_or_default();
        format!("{}{line}: {}{hint}", file.display(), self.message)
    }
}

/// What web pages and word processors put in place of TOML's own characters.
fn lookalike(character: char) -> Option<&'static str> {
    match character {
        '\u{a0}' | '\u{202f}' => Some("a no-break space"),
        '\u{2018}'..='\u{201f}' => Some("a curly quote"),
        _ => None,
    }
}

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        // The error's own display quotes the line, and serde quotes a value of the wrong type. Either may hold a secret.
        let expected = error.message().strip_prefix("invalid type:").and_then(|rest| rest.rsplit_once(", expected "));
        let message = match expected {
            Some((_, expected)) => format!("wrong type; expected {expected}"),
            None => with_nearest_name(error.message()).unwrap_or_else(|| error.message().replace('\n', "; ")),
        };
        Self { at: error.span().map(|span| span.start), message }
    }
}

/// Rewords serde's "unknown field `x`, expected one of `a`, `b`".
fn with_nearest_name(message: &str) -> Option<String> {
    let (kind, names) = match message.strip_prefix("unknown field ") {
        Some(names) => ("key", names),
        None => ("value", message.strip_prefix("unknown variant ")?),
    };
    let (given, valid) = names.rsplit_once(", expected")?;
    let given = given.trim_matches('`');
    let valid = valid.split('`').skip(1).step_by(2);
    let nearest = valid.min_by_key(|name| strsim::damerau_levenshtein(&given.to_lowercase(), name))?;
    Some(format!("unknown {kind} `{}`; did you mean `{nearest}`?", given.escape_debug()))
}
