//! Asks the owners of listed objects which of them they lack and have free space for.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::cache::{Block, BlockKey, Cache, Grain, ObjectId, ObjectInfo};
use crate::cluster::peer::TIMEOUT;
use crate::cluster::rpc::route;
use crate::fetch::Sources;
use crate::listing::Listing;

/// A node whose own callers have read from a listing within this time loads its own share of it.
pub const READING_SECONDS: u64 = 10;

#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub listing: Listing,
    pub objects: Vec<Offered>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Offered {
    pub object: ObjectId,
    pub size: u64,
}

impl Offered {
    /// Its last block stands for the object, as a reader who has begun on it has brought in the first.
    fn last_block(&self) -> Option<Block> {
        // Only its place and length count, as a listing does not give the version.
        let info = ObjectInfo::undated("listed", self.size)?;
        Some(Block::at(self.object, &info, Grain::Block, self.size.checked_sub(1)?))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Vacancy {
    Wanted,
    Held,
    NoRoom,
}

pub async fn vacancies_here(cache: &Cache, objects: &[Offered]) -> Vec<Vacancy> {
    cache.scanned().await;
    // A small object's GET is sent before its space is reserved, so no space is offered twice.
    let mut promised = 0u64;
    let vacancy = |object: &Offered| match object.last_block() {
        Some(block) if cache.may_hold(&block.key) || cache.filling(&block.key).is_some() => Vacancy::Held,
        Some(block) if cache.has_free_space_after(&block, promised) => {
            promised += block.cost();
            Vacancy::Wanted
        }
        _ => Vacancy::NoRoom,
    };
    objects.iter().map(vacancy).collect()
}

/// The owners that are not to be asked for now, because they load their own share or do not answer.
#[derive(Default)]
pub struct Owners(HashMap<u64, Instant>);

impl Owners {
    /// In the order of `objects`. What is left to its owner counts as held.
    pub async fn ask(&mut self, sources: &Sources, listing: &Listing, objects: &[Offered]) -> Vec<Vacancy> {
        let (view, mut shares) = (sources.cluster.view(), BTreeMap::<_, Vec<_>>::new());
        self.0.retain(|_, since| since.elapsed() < Duration::from_secs(READING_SECONDS));
        for (index, Offered { object, size }) in objects.iter().enumerate() {
            let owner = view.owner(BlockKey::at(*object, Grain::Block, size.saturating_sub(1)).place());
            if !self.0.contains_key(&view.pool[owner].info.instance) {
                shares.entry(owner).or_default().push(index);
            }
        }
        let calls = shares.iter().map(|(owner, share)| {
            let offer =
                Offer { listing: listing.clone(), objects: share.iter().map(|index| objects[*index]).collect() };
            let peer = view.pool[*owner].peer.clone();
            async move {
                match peer {
                    Some(peer) => peer.call(route::VACANCIES, &offer, TIMEOUT).await.ok().flatten(),
                    None => Some(vacancies_here(&sources.cache, &offer.objects).await),
                }
            }
        });
        let (answers, mut all) = (join_all(calls.collect::<Vec<_>>()).await, vec![Vacancy::Held; objects.len()]);
        for ((owner, share), answer) in shares.iter().zip(answers) {
            match answer {
                Some(answer) => share.iter().zip(answer).for_each(|(index, vacancy)| all[*index] = vacancy),
                None => _ = self.0.insert(view.pool[*owner].info.instance, Instant::now()),
            }
        }
        all
    }
}
