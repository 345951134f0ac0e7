//! Listings through a node leave out the access notes.

use crate::support::tiers::*;
use crate::support::*;

const KEYS: [&str; 7] = ["!a b+é", ".nearside", ".nearside-x", ".nearside0", "b/.nearside/c", "b/d", "z"];
const CURSORS: [(&str, &str); 4] = [
    ("NextContinuationToken", "continuation-token"),
    ("NextMarker", "marker"),
    ("NextKeyMarker", "key-marker"),
    ("NextVersionIdMarker", "version-id-marker"),
];

/// The names on each page, as a client gets them that follows the listing to its end.
async fn list(client: &Client, bucket: &str, query: &[(&str, &str)]) -> Result<Vec<Vec<String>>> {
    let is_encoded = query.contains(&("encoding-type", "url"));
    let decode = |name: String| match is_encoded {
        true => percent_encoding::percent_decode_str(&name.replace('+', " ")).decode_utf8_lossy().into_owned(),
        false => name,
    };
    let (mut pages, mut cursor) = (Vec::new(), Vec::<(&str, String)>::new());
    while pages.len() < 100 {
        let asked = query.iter().copied().chain(cursor.iter().map(|(name, value)| (*name, value.as_str())));
        let reply = asked.fold(client.get(bucket), |request, (name, value)| request.query(name, value)).await?.ok()?;
        // The first `Prefix` repeats the request's.
        let names = reply.elements("Key").into_iter().chain(reply.elements("Prefix").into_iter().skip(1));
        let names: Vec<_> = names.map(decode).collect();
        assert!(reply.elements("KeyCount").iter().all(|count| *count == names.len().to_string()), "{}", reply.text());
        let given = |(element, name)| Some((name, decode(reply.elements(element).pop()?)));
        cursor = CURSORS.into_iter().filter_map(given).collect();
        if cursor.is_empty() {
            cursor.extend(names.last().map(|key| ("marker", key.clone())));
        }
        pages.push(names);
        if reply.element("IsTruncated")? == "false" {
            return Ok(pages);
        }
    }
    anyhow::bail!("the listing {query:?} does not end")
}

#[tokio::test]
async fn every_listing_is_that_of_a_bucket_without_notes() -> Result<()> {
    let cached = "list_max_age = \"10m\"\n";
    for (keys, more) in [(&KEYS[..], ""), (&KEYS[4..], ""), (&KEYS[..], cached), (&KEYS[4..], cached)] {
        let rig = rig_with(|setup| setup.tables += more).await?;
        rig.node.set("listing_page", 5).await?;
        rig.store.create_bucket("twin");
        for key in keys {
            rig.put(&format!("data/{key}"), 1);
            rig.put(&format!("twin/{key}"), 1);
        }
        (0..30).for_each(|number| drop(rig.put(&format!("data/.nearside/access/old/notes/{number}"), 1)));
        for kind in [("list-type", "2"), ("versions", ""), ("prefix", "")] {
            for delimiter in ["", "/", "r"] {
                for (size, encoding) in [("1", "url"), ("2", "none"), ("3", "url"), ("1000", "none")] {
                    let mut query = vec![kind, ("delimiter", delimiter), ("max-keys", size)];
                    query.extend((encoding == "url").then_some(("encoding-type", "url")));
                    let expected = list(&rig.direct, "twin", &query).await?;
                    assert_eq!(list(&rig.via, "data", &query).await?, expected, "{query:?}");
                }
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_bucket_with_only_notes_is_empty() -> Result<()> {
    let rig = rig_with(|_| {}).await?;
    for query in [[("list-type", "2"), ("max-keys", "1")], [("prefix", ".n"), ("delimiter", "/")]] {
        assert_eq!(list(&rig.via, "data", &query).await?, [Vec::<String>::new()], "{query:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_listing_goes_on_past_more_hidden_keys_than_one_page_may_skip() -> Result<()> {
    let rig = rig_with(|_| {}).await?;
    (0..30).for_each(|number| drop(rig.put(&format!("data/.nearside/é {number}"), 1)));
    rig.put("data/z", 1);
    for kind in [("list-type", "2"), ("versions", ""), ("prefix", "")] {
        let pages = list(&rig.via, "data", &[kind, ("max-keys", "1"), ("encoding-type", "url")]).await?;
        assert_eq!(pages.concat(), ["z"], "{kind:?}");
    }
    Ok(())
}

#[tokio::test]
async fn the_folder_shows_when_it_is_named_and_in_a_bucket_without_the_rule() -> Result<()> {
    let rig = rig_with(|_| {}).await?;
    for prefix in [".nearside", ".nearside/access/"] {
        assert_eq!(list(&rig.via, "data", &[("prefix", prefix)]).await?.concat(), rig.store.keys("data"));
    }
    rig.store.create_bucket("other");
    rig.put("other/.nearside/a", 1);
    assert_eq!(list(&rig.via, "other", &[]).await?, [[".nearside/a"]]);
    Ok(())
}

#[tokio::test]
async fn a_warm_of_the_bucket_leaves_the_notes_out() -> Result<()> {
    let rig = rig_with(|_| {}).await?;
    rig.put("data/a", SIZE);
    let progress = rig.via.post("data", "").query("x-nearside", "warm").await?.ok()?.text();
    let last: serde_json::Value = serde_json::from_str(progress.lines().last().unwrap())?;
    assert_eq!((&last["objects"], &last["failed"]), (&1.into(), &0.into()), "{last}");
    Ok(())
}
