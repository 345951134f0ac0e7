//! Listings under `list_max_age`.

use futures_util::future::try_join_all;

use crate::support::listing::*;
use crate::support::pool::Pool;
use crate::support::staging::{POINTER_BYTES, SLOW, Site, Stage};
use crate::support::*;

pub const LISTED: &str = "[[rule]]\nprefix = \"data/\"\nlist_max_age = \"10m\"\n";
const STALE: &str = "[[rule]]\nprefix = \"data/\"\nlist_max_age = \"10m\"\nstale_if_error = \"24h\"\n";
const V2: (&str, &str) = ("list-type", "2");
const HOUR: u64 = 3600;

fn put_keys(store: &Store, count: usize) {
    (0..count).for_each(|number| drop(store.put(&format!("data/set/{number:04}"), "x")));
}

/// The requests that could give entries, as opposed to those that only ask for permission.
fn pages_sent(store: &Store) -> usize {
    let asks_permission = |request: &Logged| request.param("start-after").is_some_and(|it| it.ends_with(char::MAX));
    store.requests().iter().filter(|request| is_listing(request) && !asks_permission(request)).count()
}

fn may_list(store: &Store, user: &str, prefix: Option<&str>) {
    store.set_user(prefix.into_iter().fold(User::new(&keys(user)), |user, it| user.allow(&[Action::List], it)));
}

fn origin_goes_down(store: &Store) {
    store.fail_always(Fault::Error(503, "ServiceUnavailable"), |_| true);
}

#[tokio::test]
async fn the_cluster_lists_once_in_whatever_form_clients_ask() -> Result<()> {
    let pool = Pool::set_up(3, |_, setup| setup.tables += LISTED).await?;
    put_keys(&pool.store, 2100);
    let (clients, direct) =
        ([0, 1, 2].map(|node| pool.via(node)), [Client::new(pool.store.addr(), Some(keys("admin")))]);
    let together = try_join_all(clients.iter().chain(&clients).map(|client| etags(client, "set/"))).await?;
    assert!(together.iter().all(|listed| listed.len() == 2100));
    assert_eq!(pages_sent(&pool.store), 3);
    for form in [
        &[V2, ("max-keys", "700"), ("encoding-type", "url")][..],
        &[V2, ("start-after", "set/1995"), ("max-keys", "35"), ("fetch-owner", "false")],
        &[V2, ("max-keys", "5000")],
    ] {
        let query = [form, &[("prefix", "set/")]].concat();
        let expected = pages(&direct, &query).await?;
        pool.store.reset_counts();
        assert_eq!(pages(&clients, &query).await?, expected, "{query:?}");
        assert_eq!(pages_sent(&pool.store), 0, "{query:?}");
    }
    // A node fetches one page to learn whether the origin shows this caller the owners.
    let query = [("prefix", "set/"), ("max-keys", "450")];
    assert_eq!(pages(&clients, &query).await?, pages(&direct, &query).await?);
    pool.store.reset_counts();
    assert_eq!(pages(&clients, &[("prefix", "set/")]).await?.len(), 3);
    assert_eq!(pool.store.requests().len(), 0);
    Ok(())
}

#[tokio::test]
async fn a_large_pool_lists_once_through_relays() -> Result<()> {
    let pool = Pool::set_up(5, |_, setup| setup.tables += LISTED).await?;
    pool.set("crowd", 1).await?;
    pool.set("listing_page", 4).await?;
    put_keys(&pool.store, 30);
    let clients: Vec<_> = (0..5).map(|node| pool.via(node)).collect();
    for prefix in ["", "s", "se", "set", "set/"] {
        pool.store.reset_counts();
        let listed = try_join_all(clients.iter().map(|client| etags(client, prefix))).await?;
        assert!(listed.iter().all(|listed| listed.len() == 30));
        assert_eq!(pages_sent(&pool.store), 8, "{prefix}");
    }
    Ok(())
}

#[tokio::test]
async fn only_list_max_age_caches_and_only_for_that_long() -> Result<()> {
    let rules = "[[rule]]\nprefix = \"data/\"\nmax_age = \"forever\"\n[[rule]]\nprefix = \"data/set/\"\n\
                 list_max_age = \"1h\"\n[[rule]]\nprefix = \"data/set/b/live/\"\n";
    let rig = Rig::with(rules).await?;
    let counts = async || {
        let listed = try_join_all(["", "set/a/", "set/b/"].map(|prefix| etags(&rig.via, prefix))).await?;
        anyhow::Ok(listed.iter().map(|listed| listed.len()).collect::<Vec<_>>())
    };
    assert_eq!(counts().await?, [0, 0, 0]);
    ["data/set/a/k", "data/set/b/live/k"].iter().for_each(|path| drop(rig.put(path, 1)));
    assert_eq!(counts().await?, [2, 0, 1]);
    let fresh = list(&rig.via, &[V2, ("prefix", "set/a/")]).header("cache-control", "no-cache").await?;
    assert_eq!(fresh.source("bypass").elements("Key"), ["set/a/k"]);
    rig.node.set("clock_offset_s", HOUR - 60).await?;
    assert_eq!(counts().await?, [2, 0, 1]);
    rig.node.set("clock_offset_s", HOUR).await?;
    assert_eq!(counts().await?, [2, 1, 1]);
    Ok(())
}

#[tokio::test]
async fn each_caller_needs_the_origins_yes_for_each_listing() -> Result<()> {
    let rig = Rig::with(&LISTED.replace("10m", "forever")).await?;
    put_keys(&rig.store, 3);
    may_list(&rig.store, "alice", Some("data/set/"));
    may_list(&rig.store, "bob", None);
    let alice = rig.node.client("alice");
    for form in [V2, ("marker", "set/0000")] {
        for prefix in ["set/", "se"] {
            list(&rig.via, &[form, ("prefix", prefix)]).await?.is(200);
        }
        list(&alice, &[form, ("prefix", "set/")]).await?.is(200);
        for (client, prefix) in [(&alice, "se"), (&rig.node.client("bob"), "set/"), (&rig.node.anonymous(), "set/")] {
            list(client, &[form, ("prefix", prefix)]).await?.is_error(403, "AccessDenied");
        }
    }
    list(&alice, &[V2, ("prefix", "set/")]).await?.source("hit");
    may_list(&rig.store, "alice", None);
    rig.node.set("clock_offset_s", 15 * 60).await?;
    list(&alice, &[V2, ("prefix", "set/")]).await?.is_error(403, "AccessDenied");
    list(&rig.via, &[V2, ("prefix", "set/")]).await?.source("hit");
    Ok(())
}

#[tokio::test]
async fn a_policy_that_caps_the_page_size_holds() -> Result<()> {
    let rig = Rig::with(LISTED).await?;
    put_keys(&rig.store, 3);
    may_list(&rig.store, "alice", Some("data/"));
    let is_too_large = |it: &Logged| it.access_key.as_deref() == Some("alice") && it.param("max-keys") != Some("2");
    rig.store.fail_always(Fault::Error(403, "AccessDenied"), is_too_large);
    list(&rig.via, &[V2]).await?.is(200);
    assert_eq!(pages(&[rig.node.client("alice")], &[V2, ("max-keys", "2")]).await?.len(), 2);
    list(&rig.node.client("alice"), &[V2, ("max-keys", "3")]).await?.is(403);
    Ok(())
}

#[tokio::test]
async fn a_store_that_rejects_the_request_for_permission_is_asked_for_a_page() -> Result<()> {
    let rig = Rig::with(LISTED).await?;
    rig.store.fail_always(Fault::Error(400, "InvalidArgument"), |request| request.param("start-after").is_some());
    may_list(&rig.store, "alice", Some("data/"));
    list(&rig.via, &[V2]).await?.is(200);
    for source in ["miss", "hit"] {
        list(&rig.node.client("alice"), &[V2]).await?.is(200).source(source);
    }
    Ok(())
}

#[tokio::test]
async fn a_token_outlasts_its_page_its_node_and_its_rule() -> Result<()> {
    let mut rig = Rig::with(LISTED).await?;
    put_keys(&rig.store, 5);
    let query = [V2, ("max-keys", "2"), ("start-after", "set/0000"), ("encoding-type", "url")];
    let token_of = async |client: &Client| list(client, &query).await?.element("NextContinuationToken");
    let (own, origins) = (token_of(&rig.via).await?, token_of(&rig.direct).await?);
    let expected = page_in(&list(&rig.direct, &query).query("continuation-token", &origins).await?);
    let check = async |client: &Client| {
        for token in [&own, &origins] {
            let reply = list(client, &query).query("continuation-token", token).await?;
            assert_eq!((page_in(&reply), &reply.element("ContinuationToken")?), (expected.clone(), token));
        }
        list(client, &query).query("continuation-token", "nearside1.!").await?.is_error(400, "InvalidArgument");
        anyhow::Ok(())
    };
    rig.node.set("clock_offset_s", HOUR).await?;
    check(&rig.via).await?;
    rig.crash_and_restart().await?;
    check(&rig.via).await?;
    check(&rig.second_node("").await?.client("admin")).await
}

#[tokio::test]
async fn a_write_costs_only_its_page_and_outdates_one_that_is_on_its_way() -> Result<()> {
    let rig = Rig::with(LISTED).await?;
    rig.node.set("listing_page", 10).await?;
    put_keys(&rig.store, 50);
    let gate = Gate::default();
    rig.store.fail(1, Fault::HoldReply(gate.clone()), is_listing);
    let early = begin(list(&rig.via, &[V2]));
    until_held(&gate).await?;
    rig.via.delete("data/set/0001").await?.is(204);
    gate.open();
    early.await??.is(200);
    assert_eq!(etags(&rig.via, "").await?.len(), 49);
    rig.via.put("data/set/0025x", "new").await?.is(200);
    rig.store.reset_counts();
    let listed = etags(&rig.via, "").await?;
    assert_eq!((pages_sent(&rig.store), listed), (2, etags(&rig.direct, "").await?));
    Ok(())
}

#[tokio::test]
async fn writes_show_that_no_peer_has_named() -> Result<()> {
    let mut pool = Pool::set_up(3, |node, setup| setup.tables += if node == 2 { "" } else { LISTED }).await?;
    let via = pool.via(0);
    let shows = async |key: &str| until(key, async || Ok(etags(&via, "").await?.contains_key(key))).await;
    assert!(etags(&via, "").await?.is_empty());
    pool.via(2).put("data/without-the-rule", "").await?.is(200);
    shows("without-the-rule").await?;
    // As if the node had died between its reply and telling the others.
    pool.store.put("data/untold", "");
    pool.nodes[1].restart().await?;
    shows("untold").await?;
    pool.until_whole().await?;
    etags(&via, "").await?;
    pool.store.put("data/direct", "");
    pool.run(1, "admin", &["evict", "s3://data/other"]).await?.map_err(anyhow::Error::msg)?;
    assert!(etags(&via, "").await?.contains_key("direct"));
    Ok(())
}

#[tokio::test]
async fn a_pending_write_shows_as_its_object_before_and_after_its_move() -> Result<()> {
    let site = Site::start(Stage::Disk).await?;
    let node = site.node_with("list_max_age = \"forever\"").await?;
    let (via, gate) = ([node.client("admin")], site.hold_moves());
    site.far.put("data/odd", pattern(1, POINTER_BYTES));
    list(&via[0], &[V2]).await?.source("miss");
    list(&via[0], &[V2]).await?.source("hit");
    let etag = via[0].put("data/staged", pattern(2, SLOW)).await?.etag();
    for _ in 0..2 {
        let page = page_in(&list(&via[0], &[V2]).await?);
        assert_eq!((&page["Size"][1], &page["ETag"][1]), (&SLOW.to_string(), &etag));
    }
    assert!(site.is_pointer("data/staged"));
    gate.open();
    until("it has moved", async || Ok(!site.is_pointer("data/staged"))).await?;
    assert_eq!(pages(&via, &[V2]).await?, pages(std::slice::from_ref(&site.direct), &[V2]).await?);
    list(&via[0], &[V2]).await?.source("hit");
    Ok(())
}

#[tokio::test]
async fn pages_beyond_memory_come_from_the_disk_and_a_damaged_one_from_the_origin() -> Result<()> {
    let rig = Rig::set_up(|setup| {
        setup.tables += LISTED;
        setup.edit = |config| config.replace("memory = \"16MiB\"", "memory = \"1MiB\"");
    });
    let rig = rig.await?;
    put_keys(&rig.store, 2500);
    let expected = etags(&rig.via, "").await?;
    until("the pages are stored", async || Ok(rig.node.blocks().len() == 3)).await?;
    rig.node.settle().await?;
    rig.store.reset_counts();
    assert_eq!((etags(&rig.via, "").await?, pages_sent(&rig.store)), (expected.clone(), 0));
    rig.node.blocks().iter().try_for_each(|page| page.flip(1000))?;
    assert_eq!(etags(&rig.via, "").await?, expected);
    assert!(pages_sent(&rig.store) >= 2);
    Ok(())
}

#[tokio::test]
async fn an_error_is_passed_on_and_never_kept() -> Result<()> {
    let rig = Rig::with(LISTED).await?;
    put_keys(&rig.store, 3);
    rig.store.fail(4, Fault::Error(503, "SlowDown"), is_listing);
    list(&rig.via, &[V2]).await?.is_error(503, "SlowDown");
    rig.store.fail(1, Fault::CutBody(300), is_listing);
    list(&rig.via, &[V2]).await?.is(503);
    rig.store.fail(1, Fault::ErrorIn200, is_listing);
    assert_eq!((etags(&rig.via, "").await?.len(), etags(&rig.via, "").await?.len()), (3, 3));
    rig.node.set("clock_offset_s", HOUR).await?;
    origin_goes_down(&rig.store);
    list(&rig.via, &[V2]).await?.is(503);
    Ok(())
}

#[tokio::test]
async fn stale_if_error_covers_a_restart_but_no_stranger_and_no_known_write() -> Result<()> {
    let mut rig = Rig::with(STALE).await?;
    put_keys(&rig.store, 3);
    may_list(&rig.store, "alice", Some("data/"));
    let expected = etags(&rig.via, "set/").await?;
    etags(&rig.via, "other/").await?;
    rig.via.put("data/other/k", "").await?.is(200);
    until("the page is stored", async || Ok(rig.node.blocks().len() == 1)).await?;
    rig.node.process.terminate()?;
    rig.node.process.exit().await?;
    origin_goes_down(&rig.store);
    rig.crash_and_restart().await?;
    rig.node.set("clock_offset_s", 23 * HOUR).await?;
    let query = [V2, ("prefix", "set/")];
    list(&rig.via, &query).await?.source("stale");
    assert_eq!(etags(&rig.via, "set/").await?, expected);
    list(&rig.node.client("alice"), &query).await?.is(503);
    list(&rig.via, &[V2, ("prefix", "other/")]).await?.is(503);

    rig.store.clear_faults();
    rig.store.fail_always(Fault::HoldRequest(Gate::default()), is_listing);
    rig.node.set("patience_ms", 50).await?;
    list(&rig.via, &query).await?.source("stale");
    rig.store.clear_faults();
    origin_goes_down(&rig.store);
    rig.node.set("clock_offset_s", 24 * HOUR).await?;
    list(&rig.via, &query).await?.is(503);
    Ok(())
}

#[tokio::test]
async fn a_restarted_node_asks_an_origin_that_is_up() -> Result<()> {
    let mut rig = Rig::with(STALE).await?;
    assert!(etags(&rig.via, "").await?.is_empty());
    rig.node.process.terminate()?;
    rig.node.process.exit().await?;
    put_keys(&rig.store, 1);
    rig.crash_and_restart().await?;
    assert_eq!(etags(&rig.via, "").await?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_refusal_ends_a_callers_listings_on_every_node_and_for_good() -> Result<()> {
    let mut pool = Pool::set_up(2, |_, setup| setup.tables += STALE).await?;
    may_list(&pool.store, "alice", Some("data/"));
    let status = async |node: &Node, user: &str| anyhow::Ok(list(&node.client(user), &[V2]).await?.status);
    for (node, user) in pool.nodes.iter().flat_map(|node| [(node, "admin"), (node, "alice")]) {
        assert_eq!(status(node, user).await?, 200);
    }
    until("the pages are stored", async || Ok(pool.blocks() == 2)).await?;
    may_list(&pool.store, "alice", None);
    list(&pool.nodes[0].client("alice"), &[V2, ("prefix", "another")]).await?.is(403);
    origin_goes_down(&pool.store);
    until("the peer has heard", async || Ok(status(&pool.nodes[1], "alice").await? == 503)).await?;
    pool.nodes[0].restart().await?;
    assert_eq!((status(&pool.nodes[0], "alice").await?, status(&pool.nodes[0], "admin").await?), (503, 200));
    Ok(())
}
