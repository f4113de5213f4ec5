//! Picks the updates that are counted, so that most callers take no lock for detection.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use coalescer_model::{RecordId, Update, config::Monitor};
use parking_lot::{Mutex, MutexGuard};

use super::Detector;

/// An update this heavy is always counted: a sample would miss or magnify it.
const HEAVY: usize = 4096;

pub struct Detection {
    detector: Mutex<Detector>,
    /// How many updates a sample stands for now, or 0 if there is no detection.
    gap: AtomicU64,
}

struct Sample {
    /// The update's place in its call.
    index: usize,
    record: RecordId,
    /// `None` for a read.
    bytes: Option<u64>,
    times: u64,
}

/// The samples of one call.
pub struct Sampler {
    gap: u64,
    /// How many updates come before the next sample.
    skip: u64,
    samples: Vec<Sample>,
}

impl Detection {
    pub fn new(settings: &Monitor, shards: u16) -> Self {
        Self {
            detector: Mutex::new(Detector::new(settings, shards)),
            gap: u64::from(settings.detect).into(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Detector> {
        self.detector.lock()
    }

    #[inline]
    pub fn sampler(&self) -> Sampler {
        let gap = self.gap.load(Relaxed);
        // A random start, because a fixed one could fall in step with the traffic.
        Sampler { gap, skip: if gap > 1 { fastrand::u64(..gap) } else { 0 }, samples: Vec::new() }
    }

    /// Counts the samples of the updates that were accepted.
    #[inline]
    pub fn count(
        &self,
        sampler: Sampler,
        is_accepted: impl Fn(usize) -> bool,
        now: impl FnOnce() -> u64,
    ) {
        if sampler.samples.is_empty() {
            return;
        }
        let (now, mut detector) = (now(), self.lock());
        detector.advance(now);
        for Sample { record, bytes, times, .. } in
            sampler.samples.iter().filter(|it| is_accepted(it.index))
        {
            match bytes {
                Some(bytes) => detector.write(record, *bytes, *times),
                None => detector.sampled_read(record, *times),
            }
        }
        self.gap.store(detector.gap(), Relaxed);
    }

    /// Narrows the gap once the traffic has ebbed.
    pub fn advance(&self, now: u64) {
        let mut detector = self.lock();
        detector.advance(now);
        self.gap.fetch_min(detector.gap(), Relaxed);
    }
}

impl Sampler {
    /// How many the next one stands for, if it is to be a sample.
    #[inline]
    fn pick(&mut self, bytes: usize) -> Option<u64> {
        if bytes >= HEAVY {
            return Some(1);
        }
        let is_due = self.skip == 0;
        self.skip = if is_due { self.gap } else { self.skip } - 1;
        is_due.then_some(self.gap)
    }

    #[inline(always)]
    pub fn see(&mut self, index: usize, update: &Update) {
        if self.gap > 0 {
            self.see_piece(index, update);
            if let Some(parts) = &update.parts {
                parts.iter().for_each(|part| self.see_piece(index, part));
            }
        }
    }

    #[inline(always)]
    fn see_piece(&mut self, index: usize, piece: &Update) {
        if let Some(times) = self.pick(piece.patch.weight()) {
            self.keep(index, piece, times);
        }
    }

    #[inline(never)]
    fn keep(&mut self, index: usize, Update { record, patch, .. }: &Update, times: u64) {
        let bytes = Some(patch.encoded_bytes() as u64);
        self.samples.push(Sample { index, record: record.clone(), bytes, times });
    }

    /// For a write of so many bytes, or else a read, that is no update.
    #[inline]
    pub fn see_use(&mut self, record: impl FnOnce() -> RecordId, bytes: Option<usize>) {
        if self.gap > 0
            && let Some(times) = self.pick(bytes.unwrap_or(0))
        {
            let bytes = bytes.map(|bytes| bytes as u64);
            self.samples.push(Sample { index: 0, record: record(), bytes, times });
        }
    }
}
