//! `--dataset` and `datasets`: short for a rule whose objects never change and all have the same readers.

use serde::{Deserialize, Deserializer, de};
use toml::{Spanned, Table};

use crate::config::file::Fault;
use crate::config::rules::{Rule, Rules};
use crate::config::typed;
use crate::s3::Prefix;

pub const KEYS: &str = "max_age = \"forever\"\ngrant = \"prefix\"\nlist_max_age = \"10m\"\nprefetch = true";

pub fn parse(text: &str) -> Result<Prefix, String> {
    // Two in one value would be a valid prefix that matches nothing.
    if text.trim().split([' ', ',', ';']).skip(1).any(|word| matches!(typed::without_scheme(word), Ok(Some(_)))) {
        return Err(format!("`{}` names several data sets; give each by itself", text.escape_debug()));
    }
    typed::url_prefix(text)
}

pub(super) fn key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Prefix>, D::Error> {
    Vec::<String>::deserialize(deserializer)?.iter().map(|text| parse(text).map_err(de::Error::custom)).collect()
}

impl Rules {
    /// A rule with the same prefix keeps the keys that it has in `file`, and gains the others.
    pub(super) fn add_dataset(&mut self, dataset: &Prefix, file: &Table) -> Result<(), Fault> {
        let prefix = format!("{}/{}", dataset.bucket, dataset.key);
        let index = self.iter().position(|rule| rule.prefix == prefix);
        let span = index.map(|index| self.0[index].span());
        let fault = |message| Fault { at: span.as_ref().map(|span| span.start), message };
        let mut keys: Table = KEYS.parse()?;
        let written = index.and_then(|index| file.get("rule")?.get(index)?.as_table());
        keys.extend(written.cloned().unwrap_or_default());
        if keys.contains_key("stage") {
            return Err(fault(format!(
                "{dataset} cannot be a data set, whose objects never change, and have a `stage`"
            )));
        }
        // The prefix is set afterwards, as its escapes are resolved already.
        keys.insert("prefix".to_owned(), "".into());
        let mut rule: Rule = keys.try_into()?;
        rule.prefix = prefix;
        let rule = Spanned::new(span.unwrap_or(0..0), rule);
        match index {
            Some(index) => self.0[index] = rule,
            None => self.0.push(rule),
        }
        Ok(())
    }
}
