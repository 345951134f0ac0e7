//! Paths, prefixes and names as people type them. Almost any text is a valid folder or key, so a slip would be
//! taken at its word unless it is caught here.

use std::path::{Path, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::{Deserialize, Deserializer, de};

use crate::s3::Prefix;

/// Hadoop and Spark write the last two.
const SCHEMES: [&str; 3] = ["s3", "s3a", "s3n"];

/// Text that is used as it is written.
pub fn check_literal(text: &str) -> Result<(), String> {
    check_visible(text)?;
    slip_in(text).map_or(Ok(()), |(_, fault)| Err(format!("`{}` {fault}", text.escape_debug())))
}

/// The same for text that may really hold what looks like a slip. Such a character is written in brackets, as in a
/// shell's patterns, because a backslash would need an escape of its own in TOML and in YAML.
fn literal(text: &str) -> Result<String, String> {
    check_visible(text)?;
    slip_in(text).map_or_else(|| Ok(unescape(text)), |slip| Err(refusal(text, slip)))
}

fn refusal(text: &str, (character, fault): (char, &str)) -> String {
    format!("`{}` {fault}. If `{character}` is part of the name, write `[{character}]`", text.escape_debug())
}

pub fn check_visible(text: &str) -> Result<(), String> {
    if text.trim().is_empty() {
        return Err("the value is blank; fill it in, or leave it out".to_owned());
    }
    if text.contains(|c: char| c.is_control() || matches!(c, '\u{200b}' | '\u{2060}' | '\u{feff}')) {
        return Err(format!("`{}` holds an invisible character; remove it", text.escape_debug()));
    }
    Ok(())
}

/// The character at fault, and why. None of these matches one that is in brackets.
fn slip_in(text: &str) -> Option<(char, &'static str)> {
    const VARIABLE: &str = "holds a variable, which nearside does not expand; write its value";
    let ends = || text.chars().next().into_iter().chain(text.chars().next_back());
    let starts_variable = |rest: &str| rest.starts_with(|c: char| c.is_ascii_alphabetic() || "_{(".contains(c));
    if let Some(space) = ends().find(|c| c.is_whitespace()) {
        Some((space, "begins or ends with a space; remove it"))
    } else if let Some(quote) = ends().find(|c| is_quote(*c)) {
        Some((quote, "has quotes as part of its value; remove them"))
    } else if text.split('$').skip(1).any(starts_variable) {
        Some(('$', VARIABLE))
    } else {
        text.contains("{{").then_some(('{', VARIABLE))
    }
}

fn is_quote(character: char) -> bool {
    matches!(character, '"' | '\'' | '\u{2018}'..='\u{201f}')
}

/// Other brackets stay, so `run[1]` needs no escape.
fn unescape(text: &str) -> String {
    let characters: Vec<_> = text.chars().collect();
    let (mut plain, mut rest) = (String::new(), &characters[..]);
    while let [first, others @ ..] = rest {
        let character;
        (character, rest) = match rest {
            ['[', c, ']', after @ ..] if "$*{[".contains(*c) || c.is_whitespace() || is_quote(*c) => (c, after),
            _ => (first, others),
        };
        plain.push(*character);
    }
    plain
}

/// How to type a prefix so that it is taken as it is. It must end in neither a space nor a quote.
pub fn escape(prefix: &str) -> String {
    prefix.chars().map(|c| if "$*{[".contains(c) { format!("[{c}]") } else { c.to_string() }).collect()
}

/// Expands `~`.
fn path(typed: PathBuf) -> Result<PathBuf, String> {
    let text = typed.to_string_lossy();
    if text.is_empty() {
        return Err("a path is empty; fill it in, or leave it out".to_owned());
    }
    if text.contains("://") {
        // Not quoted, as a URL may hold a password.
        return Err("a path on this machine is needed here, not a URL".to_owned());
    }
    let plain = literal(&text)?;
    // A name that is not UTF-8 must keep its bytes.
    let typed = if typed.to_str().is_some() { plain.into() } else { typed.clone() };
    if !text.starts_with('~') {
        return Ok(typed);
    }
    match (typed.strip_prefix("~"), std::env::var_os("HOME").filter(|home| !home.is_empty())) {
        (Ok(rest), Some(home)) => Ok(Path::new(&home).join(rest)),
        (Ok(_), None) => Err(format!("`{text}` begins with `~`, but HOME is not set; write the whole path")),
        (Err(_), _) => Err(format!("`{text}` names a user's home, and only `~/` is expanded; write the whole path")),
    }
}

/// The `value_parser` of a flag that takes a path.
pub fn path_flag() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().try_map(|text| path(text.into()))
}

#[derive(Deserialize)]
#[serde(try_from = "PathBuf")]
struct TypedPath(PathBuf);

impl TryFrom<PathBuf> for TypedPath {
    type Error = String;

    fn try_from(typed: PathBuf) -> Result<Self, String> {
        path(typed).map(Self)
    }
}

/// For a `PathBuf` or an `Option` of one.
pub(super) fn path_key<'de, D: Deserializer<'de>, T: From<PathBuf>>(deserializer: D) -> Result<T, D::Error> {
    Ok(TypedPath::deserialize(deserializer)?.0.into())
}

pub(super) fn paths_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    Ok(Vec::<TypedPath>::deserialize(deserializer)?.into_iter().map(|path| path.0).collect())
}

/// For a `String` or an `Option` of one.
pub(super) fn name_key<'de, D: Deserializer<'de>, T: From<String>>(deserializer: D) -> Result<T, D::Error> {
    Ok(literal(&String::deserialize(deserializer)?).map_err(de::Error::custom)?.into())
}

/// Wider than Amazon's rule for new buckets: old ones have capitals and `_`, and Ceph's have `TENANT:`.
pub fn is_bucket_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:".contains(&byte))
        && name.contains(|c: char| c.is_ascii_alphanumeric())
        && name.matches(':').count() <= 1
        && !name.ends_with(':')
}

/// `s3://BUCKET/PREFIX`, as a command or a stage takes it.
pub fn url_prefix(text: &str) -> Result<Prefix, String> {
    if text.contains("://") {
        return prefix(text);
    }
    literal(text)?;
    Err(format!("`{}` does not have the form s3://BUCKET/PREFIX", text.escape_debug()))
}

/// `None` if it has no scheme.
pub fn without_scheme(text: &str) -> Result<Option<&str>, String> {
    match text.split_once("://").filter(|(scheme, _)| !scheme.contains('/')) {
        Some((scheme, rest)) if SCHEMES.contains(&scheme.to_ascii_lowercase().as_str()) => Ok(Some(rest)),
        // The rest of such a URL may hold a password.
        Some((scheme, _)) => {
            Err(format!("`{}://` does not name a bucket; write s3://BUCKET/PREFIX", scheme.escape_debug()))
        }
        None => Ok(None),
    }
}

/// `BUCKET/PREFIX`, with or without a scheme.
fn prefix(text: &str) -> Result<Prefix, String> {
    // No bucket's name begins with a space. A key may end with one, so that is not guessed at.
    let text = text.trim_start();
    let rest = without_scheme(text)?.unwrap_or(text);
    literal(text)?;
    if rest.replace("[*]", "").contains('*') {
        let fault = "holds a wildcard; a prefix names one bucket, and covers every key that begins with the rest";
        return Err(refusal(text, ('*', fault)));
    }
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    let fault = if !is_bucket_name(bucket) {
        "does not begin with a bucket's name, as in s3://BUCKET/PREFIX"
    } else if rest == bucket && bucket.ends_with(['-', '.', '_']) {
        "is only the start of a bucket's name; a prefix names one bucket, in full"
    } else {
        return Ok(Prefix { bucket: bucket.to_owned(), key: unescape(key) });
    };
    Err(format!("`{}` {fault}", text.escape_debug()))
}

/// A rule's prefix in its one spelling: `BUCKET/PREFIX`, or empty for every bucket.
pub(super) fn rule_prefix_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    if text.is_empty() {
        return Ok(text);
    }
    let Prefix { bucket, key } = prefix(&text).map_err(de::Error::custom)?;
    Ok(format!("{bucket}/{key}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_odd_but_real_prefix_is_kept_as_it_is() {
        let odd = [("Old_Bucket", "a b/é+%2F?#"), ("tenant:b", "/x//"), ("b", "5$/"), ("b", "mirror/https://host/")];
        for (bucket, key) in odd {
            let expected = Ok(Prefix { bucket: bucket.into(), key: key.into() });
            assert_eq!(prefix(&format!("{bucket}/{key}")), expected);
            assert_eq!(url_prefix(&format!("s3://{bucket}/{key}")), expected);
        }
    }

    #[test]
    fn a_character_in_brackets_stands_for_itself() {
        let escaped = [("[$]{x}", "${x}"), ("[{]{x}}", "{{x}}"), ("a[ ]", "a "), ("[[][*]]", "[*]"), ("[[]$]", "[$]")];
        for (typed, meant) in escaped.into_iter().chain([("run[1]/[_]/[", "run[1]/[_]/[")]) {
            assert_eq!(prefix(&format!("b/{typed}")).unwrap().key, meant);
            assert_eq!(path(typed.into()), Ok(meant.into()));
        }
    }

    #[test]
    fn an_odd_but_real_path_is_kept_as_it_is() {
        for odd in ["/mnt/my disk/é", "/mnt/c$/x", "./~x", "a~", "/mnt/100%"] {
            assert_eq!(path(odd.into()), Ok(odd.into()));
        }
    }
}
