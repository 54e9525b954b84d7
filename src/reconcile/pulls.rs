//! The images that nodes fetch ahead of their turn. Nothing waits for these, and each is tried once:
//! the node's claim pulls again, and tells of any failure.

use std::collections::BTreeMap;

use kedge_model::{Change, Object};
use tokio_util::task::AbortOnDropHandle;

use super::steps::Job;

/// Dropping one stops it.
#[derive(Default)]
pub struct Pulls(BTreeMap<Object, AbortOnDropHandle<()>>);

impl Pulls {
    pub fn keep_only(&mut self, wanted: &[Change]) {
        let is_wanted = |object: &Object| {
            wanted
                .iter()
                .any(|it| it.object == *object && it.next.is_ok())
        };
        self.0.retain(|object, _| is_wanted(object));
    }

    pub fn has(&self, change: &Change) -> bool {
        self.0.contains_key(&change.object)
    }

    pub fn start(&mut self, change: &Change, mut job: Job) {
        // A pause does not wait for it.
        job.input.site_lock = None;
        let task = tokio::spawn(async { drop(job.run().await) });
        self.0
            .insert(change.object.clone(), AbortOnDropHandle::new(task));
    }
}
