//! Follows a listing to its end, as a client does.

use std::collections::BTreeMap;

use super::*;

/// Each element's texts, decoded. Tokens are opaque, so they show only as being there.
pub type Page = BTreeMap<&'static str, Vec<String>>;

const NAMES: [&str; 6] = ["Key", "Prefix", "Delimiter", "Marker", "NextMarker", "StartAfter"];
const OTHERS: [&str; 9] =
    ["Name", "KeyCount", "MaxKeys", "IsTruncated", "EncodingType", "ETag", "Size", "LastModified", "StorageClass"];
const TOKENS: [&str; 2] = ["ContinuationToken", "NextContinuationToken"];

pub fn list(client: &Client, query: &[(&str, &str)]) -> Request {
    query.iter().fold(client.get("data"), |request, (name, value)| request.query(name, value))
}

pub fn page_in(reply: &Reply) -> Page {
    let is_encoded = reply.elements("EncodingType") == ["url"];
    let decode = |name: String| match is_encoded {
        true => percent_encoding::percent_decode_str(&name.replace('+', " ")).decode_utf8_lossy().into_owned(),
        false => name,
    };
    let names = NAMES.map(|name| (name, reply.elements(name).into_iter().map(decode).collect()));
    let tokens = TOKENS.map(|name| (name, vec![String::new(); reply.elements(name).len()]));
    names.into_iter().chain(OTHERS.map(|name| (name, reply.elements(name)))).chain(tokens).collect()
}

/// Each page goes through the next of `clients`.
pub async fn pages(clients: &[Client], query: &[(&str, &str)]) -> Result<Vec<Page>> {
    let (mut pages, mut cursor) = (Vec::new(), None::<(&str, String)>);
    for client in clients.iter().cycle().take(5000) {
        let mut query = query.to_vec();
        if let Some((name, value)) = &cursor {
            query.retain(|(other, _)| other != name);
            query.push((name, value));
        }
        let reply = list(client, &query).await?.ok()?;
        let page = page_in(&reply);
        let marker = page["NextMarker"].last().or(page["Key"].last()).map(|name| ("marker", name.clone()));
        cursor = reply.elements("NextContinuationToken").pop().map(|token| ("continuation-token", token)).or(marker);
        pages.push(page);
        if reply.element("IsTruncated")? == "false" {
            return Ok(pages);
        }
    }
    anyhow::bail!("the listing {query:?} does not end")
}

/// The ETag of each key under the prefix.
pub async fn etags(client: &Client, prefix: &str) -> Result<BTreeMap<String, String>> {
    let pages = pages(std::slice::from_ref(client), &[("list-type", "2"), ("prefix", prefix)]).await?;
    Ok(pages.iter().flat_map(|page| page["Key"].iter().cloned().zip(page["ETag"].iter().cloned())).collect())
}

pub fn is_listing(request: &Logged) -> bool {
    request.method == "GET" && request.path.trim_end_matches('/') == "data"
}
