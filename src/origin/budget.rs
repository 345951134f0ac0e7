//! Token buckets, which keep an origin's extra requests to a share of its ordinary ones.

use std::time::Instant;

use parking_lot::Mutex;

pub struct Terms {
    at_first: f64,
    at_most: f64,
    per_request: f64,
    per_second: f64,
}

/// One for five answers. The trickle lets an origin that fails everything be tried again at all.
pub const RETRIES: Terms = Terms { at_first: 100.0, at_most: 100.0, per_request: 0.2, per_second: 2.0 };
/// One for 25 reads, which with the first five is under 5 % from the 500th read on.
pub const HEDGES: Terms = Terms { at_first: 5.0, at_most: 20.0, per_request: 0.04, per_second: 0.0 };

pub struct Budget {
    terms: Terms,
    /// And when they were counted.
    tokens: Mutex<(f64, Instant)>,
}

impl Budget {
    pub fn new(terms: Terms) -> Self {
        Self { tokens: Mutex::new((terms.at_first, Instant::now())), terms }
    }

    pub fn earn(&self) {
        let mut tokens = self.tokens.lock();
        tokens.0 = self.terms.at_most.min(tokens.0 + self.terms.per_request);
    }

    pub fn take(&self) -> bool {
        self.take_above(0.0)
    }

    /// Leaves half of the budget to others.
    pub fn take_spare(&self) -> bool {
        self.take_above(self.terms.at_most / 2.0)
    }

    fn take_above(&self, reserve: f64) -> bool {
        let mut tokens = self.tokens.lock();
        let held = self.terms.at_most.min(tokens.0 + tokens.1.elapsed().as_secs_f64() * self.terms.per_second);
        let has_one = held >= reserve + 1.0;
        *tokens = (if has_one { held - 1.0 } else { held }, Instant::now());
        has_one
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hedges_stay_within_a_twentieth_however_many_are_wanted() {
        let budget = Budget::new(HEDGES);
        let taken = (0..1000).inspect(|_| budget.earn()).filter(|_| budget.take()).count();
        assert!((44..=45).contains(&taken), "{taken}");
    }

    #[test]
    fn half_of_the_retries_are_kept_for_clients() {
        let budget = Budget::new(Terms { per_second: 0.0, ..RETRIES });
        assert_eq!((0..200).filter(|_| budget.take_spare()).count(), 50);
        assert_eq!((0..200).filter(|_| budget.take()).count(), 50);
    }
}
