//! Asks the owner of an object's first block what is known of the object.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header;

use crate::cache::{FillEntry, Grain, Hops, ObjectInfo, Priority, Urgency};
use crate::clock;
use crate::cluster::view::Route;
use crate::fetch::bundle;
use crate::fetch::fetcher::Fetcher;
use crate::fetch::messages::{DESCRIPTION, Describe, Description, Need};
use crate::fetch::source::{BlockSource, CacheStatus};
use crate::metadata::answers::Terms;
use crate::metadata::validations::Answer;
use crate::s3::{ByteStream, HeadersExt, from_base64};
use crate::telemetry::{metrics, trace};

#[derive(Clone, Copy)]
pub struct Question {
    pub terms: Terms,
    pub need: Need,
    /// The owner gets a GET to send if it knows nothing, and not a HEAD.
    pub opens: bool,
    /// How many of the first bytes are to come with the answer.
    pub max_bytes: u64,
    pub is_access: bool,
    pub timeout: Duration,
}

pub struct Lent {
    pub answer: Answer,
    /// The object's first bytes, and their count.
    pub bytes: Option<(ByteStream, u64, CacheStatus)>,
    pub is_access_due: bool,
}

pub enum Unanswered {
    /// The owner has a record, which a listing that begins after this moment would confirm.
    Doubted(Instant),
    Missing,
    Unknown,
}

impl Fetcher {
    pub async fn ask_owner(&self, route: &Route, mut question: Question) -> Result<Lent, Unanswered> {
        loop {
            let Some((asked, sent)) = self.describe(route, &question).await else { return Err(Unanswered::Unknown) };
            let reply = bundle::describe(&route.owner, &asked, question.timeout).await;
            let reply = reply.map_err(|_| Unanswered::Unknown)?;
            let description = reply.headers().text(DESCRIPTION).and_then(|text| serde_json::from_str(text).ok());
            let (object, ages, is_access_due) = match description {
                Some(Description::Known { object, age_us, confirmed_us, is_access_due }) => {
                    (object, [age_us, confirmed_us], is_access_due)
                }
                Some(Description::NeedsHead) if question.opens => {
                    question.opens = false;
                    continue;
                }
                Some(Description::Doubted { since_us }) => {
                    return Err(Unanswered::Doubted(clock::before(clock::now(), since_us)));
                }
                Some(Description::Missing) => return Err(Unanswered::Missing),
                Some(Description::Failed) => {
                    self.tries.spend();
                    return Err(Unanswered::Unknown);
                }
                _ => return Err(Unanswered::Unknown),
            };
            let info = from_base64(&object).and_then(|bytes| ObjectInfo::from_description(&bytes));
            let info = Arc::new(info.ok_or(Unanswered::Unknown)?);
            // The ages are those at the question's arrival, so counting them from its sending can only add to them.
            let [at, confirmed] = ages.map(|micros| clock::before(sent, micros));
            let (len, status) = (asked.max_bytes.min(info.size), CacheStatus::of_peer(reply.headers()));
            let has_bytes = len > 0 && reply.headers().number(header::CONTENT_LENGTH) == Some(len);
            metrics::SHARED_ANSWERS.inc();
            if ages[0] == 0 {
                // The owner has asked the origin while this read waited.
                trace::note_origin_request();
            }
            return Ok(Lent {
                answer: Answer { info, at, confirmed, permits: [].into() },
                bytes: has_bytes.then(|| (reply.into_body(), len, status)),
                is_access_due,
            });
        }
    }

    async fn describe(&self, route: &Route, question: &Question) -> Option<(Describe, Instant)> {
        let get = self.delegate_unpinned(!question.opens).await?;
        self.sources.metadata.catch_up(&route.owner, self.key.object).await.then_some(())?;
        let (now, Terms { max_age, changed, doubted, wants_checksums, .. }) = (clock::now(), question.terms);
        let ago = |at: Instant| clock::micros(now.saturating_duration_since(at));
        let asked = Describe {
            get,
            need: question.need,
            max_age_us: clock::micros(max_age),
            changed_us: changed.map(ago),
            doubted_us: doubted.map(ago),
            wants_checksums,
            max_bytes: if question.opens { question.max_bytes } else { 0 },
            may_refer: route.relay.is_some(),
            is_access: question.is_access,
        };
        Some((asked, now))
    }

    /// Reads the bytes that came with an answer, through a spare copy if they are a whole block and there is space.
    pub fn source_of(&self, info: &ObjectInfo, (body, len, status): (ByteStream, u64, CacheStatus)) -> BlockSource {
        let (cache, block) = (&self.sources.cache, self.block_at(info, Grain::Block, 0));
        if len == block.len()
            && cache.has_free_space(&block)
            && let FillEntry::Ours(claim) = cache.claim_from(block.key, Urgency::Now, Hops::One)
        {
            claim.provenance().set_peer_hit(matches!(status, CacheStatus::Peer));
            return BlockSource::Filling(block, claim.fill(block, self.name(), Priority::Spare, async { Some(body) }));
        }
        BlockSource::Direct(body, len, status)
    }
}
