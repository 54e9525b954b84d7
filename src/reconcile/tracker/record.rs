//! What of a plan goes into the journal.

use std::collections::{BTreeMap, BTreeSet};

use kedge_model::{Plan, SyncRecord};

use super::ChangeTracker;
use crate::reconcile::Input;

impl ChangeTracker {
    pub(super) fn update_record(&mut self, plan: &Plan, input: &Input) {
        let journal = &self.context.journal;
        let mut record = SyncRecord {
            bootstrapped: self.record.bootstrapped.clone(),
            last_synced: self.last_synced(plan),
            carried: plan.carried.clone(),
        };
        if let Some(cluster) = self.scope.cluster(&input.desired)
            && plan.bootstrapped
        {
            record
                .bootstrapped
                .insert(cluster.bundle_fingerprint.clone());
            if !journal.has_bootstrap(&cluster.bundle_fingerprint) {
                journal.note_bootstrap(&cluster.bundle_fingerprint);
            }
        }
        if record != self.record {
            journal.set_record(&self.scope, &record);
            self.record = record;
        }
    }

    /// An object that differs, or could not be read, keeps the target that it had when it last
    /// equalled Git.
    fn last_synced(&self, plan: &Plan) -> BTreeMap<String, String> {
        let out_of_sync: BTreeSet<_> = plan
            .changes
            .iter()
            .map(|change| &change.object)
            .chain(&plan.unread)
            .collect();
        let mut last_synced = BTreeMap::new();
        for (object, target) in &plan.targets {
            let name = object.to_string();
            let synced = if out_of_sync.contains(object) {
                self.record.last_synced.get(&name)
            } else {
                Some(target)
            };
            if let Some(target) = synced {
                last_synced.insert(name, target.clone());
            }
        }
        last_synced
    }
}
