//! ListMultipartUploads and ListParts, where uploads are staged.

use std::time::{Duration, SystemTime};

use http::Method;

use crate::support::staging::*;
use crate::support::*;

on_both_stages!(
    pages_of_any_size_list_each_upload_once_and_in_order,
    aborting_all_that_is_listed_ends_the_clients_uploads_and_no_move,
    a_page_of_parts_costs_its_own_parts_and_has_their_dates,
);

fn list(client: &Client) -> Request {
    client.get("data").query("uploads", "")
}

/// Each upload's key and id, and each common prefix with an empty id, page by page.
async fn all_pages(first: Request, limit: usize) -> Result<Vec<(String, String)>> {
    let (first, mut all) = (first.query("max-uploads", limit), Vec::new());
    let mut request = first.clone();
    loop {
        let page = request.await?.ok()?;
        let mut items: Vec<_> = page.elements("Key").into_iter().zip(page.elements("UploadId")).collect();
        let folders = page.elements("CommonPrefixes").into_iter();
        items.extend(folders.map(|folder| (folder.replace("<Prefix>", "").replace("</Prefix>", ""), String::new())));
        items.sort_by(|one, other| one.0.cmp(&other.0));
        assert!(items.len() <= limit && all.len() < 100, "{}", page.text());
        all.extend(items);
        if page.element("IsTruncated")? == "false" {
            return Ok(all);
        }
        let id = page.element("NextUploadIdMarker").unwrap_or_default();
        request = first.clone().query("key-marker", page.element("NextKeyMarker")?).query("upload-id-marker", id);
    }
}

async fn pages_of_any_size_list_each_upload_once_and_in_order(stage: Stage) -> Result<()> {
    let site = Site::start(stage).await?;
    let (nodes, _ports) = site.cluster(2, "").await?;
    let clients = [site.direct.clone(), nodes[0].client("admin"), nodes[1].client("admin")];
    let (mut opened, odd) = (Vec::new(), "e <&+é");
    let keys_and_clients = [
        ("a", 1),
        ("b", 1),
        ("b", 0),
        ("b", 2),
        ("b", 0),
        ("c/1", 0),
        ("c/2", 1),
        ("d/1", 2),
        ("d/2", 2),
        (odd, 2),
        ("f", 0),
        ("g", 1),
    ];
    for (key, client) in keys_and_clients {
        let reply = clients[client].post(&format!("data/{key}"), "").query("uploads", "").await?;
        opened.push((key.to_owned(), reply.element("UploadId")?));
    }
    // The store's ids begin with a digit, and so come first here too.
    opened.sort();
    assert_eq!(opened.iter().filter(|(_, id)| id.starts_with("nearside.")).count(), 8);
    let mut folded = opened.clone();
    folded.iter_mut().filter(|(key, _)| key.contains('/')).for_each(|it| *it = (it.0[..2].to_owned(), String::new()));
    folded.dedup();
    for limit in [1, 2, 3, 1000] {
        let via = &clients[1 + limit % 2];
        assert_eq!(all_pages(list(via), limit).await?, opened, "{limit}");
        assert_eq!(all_pages(list(via).query("delimiter", "/"), limit).await?, folded, "{limit}");
        assert_eq!(all_pages(list(via).query("prefix", "c/").query("delimiter", "/"), limit).await?, opened[5..7]);
    }
    let via = &clients[1];
    let page = list(via).query("key-marker", "d/2").query("encoding-type", "url").query("max-uploads", 1).await?;
    assert_eq!([page.element("Key")?, page.element("NextKeyMarker")?], ["e%20%3C%26%2B%C3%A9"; 2]);
    assert_eq!([page.element("EncodingType")?, page.element("StorageClass")?], ["url", "STANDARD"]);
    assert!(humantime::parse_rfc3339(&page.element("Initiated")?)? > SystemTime::now() - Duration::from_secs(600));
    assert_eq!(list(via).query("max-uploads", 0).await?.is(200).elements("Key").len(), 0);
    list(via).query("max-uploads", "many").await?.is(400);

    site.far.set_user(User::new(&keys("bob")).allow(&[Action::List], "data/d/"));
    let bob = nodes[0].client("bob");
    list(&bob).await?.is_error(403, "AccessDenied");
    assert_eq!(list(&bob).query("prefix", "d/").await?.elements("Key"), ["d/1", "d/2"]);
    Ok(())
}

async fn aborting_all_that_is_listed_ends_the_clients_uploads_and_no_move(stage: Stage) -> Result<()> {
    let site = Site::start(stage).await?;
    let (nodes, _ports) = site.cluster(2, "").await?;
    let (writer, lister, data) = (nodes[0].client("admin"), nodes[1].client("admin"), pattern(1, SLOW));
    site.far.put("data/source", data.clone());
    let (moves, trials) = (site.hold_moves(), Gate::default());
    site.far.fail_always(Fault::HoldRequest(trials.clone()), on("DELETE", "data/staged"));
    Upload::of(&writer, "data/moving", data.clone()).await?.complete().await?.is(200);
    Upload::of(&writer, "data/staged", data.clone()).await?;
    let handed_over = Upload::create(&writer, "data/handed-over").await?;
    handed_over.part(1).header("x-amz-copy-source", "data/source").await?.is(200);
    until_held(&moves).await?;
    let is_open = |key: &str| site.far.open_uploads("data").iter().any(|open| open == key);
    assert!(["handed-over", "moving", "staged"].into_iter().all(is_open));

    let listed = all_pages(list(&lister), 1).await?;
    assert_eq!(listed.iter().map(|(key, _)| key).collect::<Vec<_>>(), ["handed-over", "staged"]);
    trials.open();
    for (key, id) in listed {
        lister.delete(&format!("data/{key}")).query("uploadId", id).await?.is(204);
    }
    assert_eq!(all_pages(list(&lister), 1000).await?, []);
    if stage == Stage::Bucket {
        until("only the move is open", async || Ok(site.far.open_uploads("data") == ["moving"])).await?;
        let stranger = site.node().await?;
        assert_eq!(all_pages(list(&stranger.client("admin")), 1000).await?, []);
    }
    moves.open();
    site.until_moved("data/moving", &data).await?;
    assert_eq!(nodes[0].metric("nearside_move_failures_total", &[]).await?, 0.0);
    Ok(())
}

async fn a_page_of_parts_costs_its_own_parts_and_has_their_dates(stage: Stage) -> Result<()> {
    let (site, node, via) = staging(stage).await?;
    let mut upload = Upload::create(&via, "data/k").await?;
    for number in (2..=40).step_by(2) {
        upload.add(number, number.to_string()).await?;
    }
    let date = "2026-01-02T03:04:05.000Z";
    let (name, then) =
        (site.staged(&node).into_iter().find(|name| name.ends_with(".00012")), humantime::parse_rfc3339(date)?);
    let name = name.context("part 12 is not staged")?;
    match stage {
        Stage::Bucket => site.near.amend(&format!("near/stage/{name}"), |part| part.modified = then),
        Stage::Disk => std::fs::File::open(node.setup.path(&format!("state/stage/{name}")))?.set_modified(then)?,
    }
    let page = |marker: u32| upload.request(Method::GET).query("part-number-marker", marker).query("max-parts", 3);
    site.near.reset_counts();
    let staged = page(10).await?;
    assert_eq!(staged.elements("PartNumber"), ["12", "14", "16"]);
    assert_eq!(staged.elements("LastModified").iter().map(|it| it == date).collect::<Vec<_>>(), [true, false, false]);
    let reads = site.near.requests().iter().filter(|request| request.path.contains("stage/parts/")).count();
    assert_eq!(reads, if stage == Stage::Bucket { 3 } else { 0 });

    // From here on, parts go to the origin.
    site.far.put("data/source", "copied");
    site.far.behave(|store| store.date_offset_s = -86_400);
    for number in [13, 14, 41, 42, 43, 44] {
        upload.part(number).header("x-amz-copy-source", "data/source").await?.is(200);
    }
    let mixed = page(10).await?;
    assert_eq!([mixed.elements("PartNumber"), mixed.elements("Size")], [["12", "13", "14"], ["2", "6", "6"]]);
    assert!(
        humantime::parse_rfc3339(&mixed.elements("LastModified")[1])? < SystemTime::now() - Duration::from_secs(80_000)
    );
    for (marker, is_truncated) in [(40, "true"), (41, "false")] {
        assert_eq!(page(marker).await?.element("IsTruncated")?, is_truncated);
    }
    Ok(())
}
