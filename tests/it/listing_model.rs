//! Random writes, listings, lost messages, restarts and revocations on three nodes. The origin's own listing is the model.

use fastrand::Rng;

use crate::listings::LISTED;
use crate::support::listing::*;
use crate::support::pool::{Pool, until_peers};
use crate::support::*;

/// Few, so that names meet. Some sort before the slash, and some need escapes.
const PIECES: [&str; 8] = ["a", "b", "a/", "b/", "a-", " +", "é&", "%2F"];
const PREFIXES: [&str; 5] = ["", "", "a", "a/", "b/a"];
const DELIMITERS: [&str; 5] = ["", "", "/", "/", "a-"];
/// Of the pages that the nodes fetch, so that a small bucket has many.
const PAGE_ENTRIES: u64 = 4;

type Query = Vec<(&'static str, String)>;

fn borrowed(query: &Query) -> Vec<(&str, &str)> {
    query.iter().map(|(name, value)| (*name, value.as_str())).collect()
}

struct Model {
    pool: Pool,
    rng: Rng,
    /// The node that has left, if any.
    gone: Option<usize>,
    clock_offset_s: u64,
    may_alice_list: bool,
}

impl Model {
    fn key(&mut self) -> String {
        (0..self.rng.usize(1..4)).map(|_| PIECES[self.rng.usize(..PIECES.len())]).collect()
    }

    fn up(&self) -> Vec<usize> {
        (0..3).filter(|node| Some(*node) != self.gone).collect()
    }

    fn node(&mut self) -> usize {
        let up = self.up();
        up[self.rng.usize(..up.len())]
    }

    fn query(&mut self) -> Query {
        let (is_v2, prefix) = (self.rng.bool(), PREFIXES[self.rng.usize(..PREFIXES.len())]);
        let mut query = vec![("prefix", prefix.to_owned())];
        query.push(("delimiter", DELIMITERS[self.rng.usize(..DELIMITERS.len())].into()));
        query.extend(is_v2.then(|| ("list-type", "2".into())));
        query.extend(self.rng.bool().then(|| ("encoding-type", "url".into())));
        query.extend(
            self.rng
                .choice([None, Some(3), Some(4), Some(8), Some(13)])
                .flatten()
                .map(|it: u8| ("max-keys", it.to_string())),
        );
        if self.rng.u8(..3) == 0 {
            query.push((if is_v2 { "start-after" } else { "marker" }, format!("{prefix}{}", self.key())));
        }
        query
    }

    async fn at_origin(&self, query: &Query) -> Result<Vec<Page>> {
        pages(&[Client::new(self.pool.store.addr(), Some(keys("admin")))], &borrowed(query)).await
    }

    async fn lose_invalidations(&self, node: usize, loses: bool) -> Result<()> {
        for peer in 0..3 {
            self.pool.nodes[node].set(&format!("lose_invalidations_to_node-{peer}"), loses.into()).await?;
        }
        Ok(())
    }

    /// A write shows through the other nodes a moment later.
    async fn check(&mut self, query: Query) -> Result<()> {
        let (expected, query) = (self.at_origin(&query).await?, borrowed(&query));
        let mut clients: Vec<_> = self.up().into_iter().map(|node| self.pool.via(node)).collect();
        self.rng.shuffle(&mut clients);
        until(&format!("all nodes agree on {query:?}"), async || Ok(pages(&clients, &query).await? == expected))
            .await?;
        let node = self.node();
        list(&self.pool.nodes[node].client("alice"), &query).await?.is(if self.may_alice_list { 200 } else { 403 });
        Ok(())
    }

    /// Returns once every node shows the writes before it, as each hears of a node's writes in order.
    async fn catch_up(&mut self, writer: usize) -> Result<()> {
        let etag = self.pool.via(writer).put("data/z", self.rng.u64(..).to_string()).await?.etag();
        for client in self.up().into_iter().map(|node| self.pool.via(node)) {
            until("the write shows", async || Ok(etags(&client, "z").await?.get("z") == Some(&etag))).await?;
        }
        Ok(())
    }

    async fn write(&mut self) -> Result<()> {
        let (node, path, other) = (self.node(), format!("data/{}", self.key()), self.key());
        let (via, held) = (self.pool.via(node), self.rng.choice(self.pool.store.keys("data")).unwrap_or("z".into()));
        let request = match self.rng.u8(..8) {
            0 | 1 => via.delete(&format!("data/{held}")),
            2 => delete_objects(&via, "data", &[&held, &other]),
            3 => copy(&via, &format!("data/{held}"), &path).header("x-amz-metadata-directive", "REPLACE"),
            4 => Upload::of(&via, &path, "a part").await?.complete(),
            _ => via.put(&path, pattern(self.rng.u64(..), self.rng.usize(..9))),
        };
        let loses = self.rng.u8(..4) == 0;
        self.lose_invalidations(node, loses).await?;
        request.await?.ok()?;
        let query = self.query();
        let expected = self.at_origin(&query).await?;
        assert_eq!(pages(&[via], &borrowed(&query)).await?, expected, "{query:?}");
        self.lose_invalidations(node, false).await?;
        self.check(query).await?;
        self.catch_up(node).await
    }

    async fn set_knobs(&self) -> Result<()> {
        for node in self.up().into_iter().map(|node| &self.pool.nodes[node]) {
            node.set("listing_page", PAGE_ENTRIES).await?;
            node.set("clock_offset_s", self.clock_offset_s).await?;
            until_peers(node, "pooled", self.up().len() - 1).await?;
        }
        Ok(())
    }

    async fn step(&mut self) -> Result<()> {
        match (self.rng.u8(..24), self.gone) {
            (0, None) => {
                let node = self.node();
                self.pool.nodes[node].process.kill()?;
                self.gone = Some(node);
            }
            (0..3, Some(node)) => {
                self.pool.nodes[node].restart().await?;
                self.gone = None;
                self.set_knobs().await?;
            }
            // What happens at the origin itself shows once `list_max_age` has passed.
            (3, None) => {
                self.may_alice_list = !self.may_alice_list;
                let rights: &[_] = if self.may_alice_list { &[Action::List] } else { &[] };
                self.pool.store.set_user(User::new(&keys("alice")).allow(rights, "data/"));
                let key = self.key();
                self.pool.store.put(&format!("data/{key}"), "direct");
                self.clock_offset_s += 600;
                self.set_knobs().await?;
            }
            (4..14, _) => self.write().await?,
            _ => {
                let query = self.query();
                self.check(query).await?
            }
        }
        Ok(())
    }
}

#[tokio::test]
async fn every_listing_is_the_origins() -> Result<()> {
    let seed = setting("NEARSIDE_TEST_SEED", 1)?;
    let pool = Pool::set_up(3, |_, setup| setup.tables += LISTED).await?;
    pool.store.set_user(User::new(&keys("alice")));
    let mut model = Model { pool, rng: Rng::with_seed(seed), gone: None, clock_offset_s: 0, may_alice_list: false };
    for _ in 0..40 {
        let key = model.key();
        model.pool.store.put(&format!("data/{key}"), "first");
    }
    model.set_knobs().await?;
    for step in 0..setting("NEARSIDE_TEST_STEPS", 120)? {
        model.step().await.with_context(|| format!("in step {step} with the seed {seed}"))?;
    }
    let mut hits = 0.0;
    for node in model.up() {
        hits += model.pool.nodes[node].metric("nearside_listings_total", &["source=\"hit\""]).await?;
    }
    assert!(hits > 0.0, "nothing was cached");
    Ok(())
}
