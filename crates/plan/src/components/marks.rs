//! The marks that a component's rollout writes.

use std::collections::BTreeSet;

use kedge_model::{
    ComponentMark, DiffResult, FieldPath, InventoryEntry, LiveObject, MARK_FORMAT, Manage,
    Mismatch, Operation,
};

use super::operation::ComponentRollout;

impl ComponentRollout<'_> {
    /// The present operation, or a new one that can still undo what an unfinished one did.
    pub fn operation(&self) -> Operation {
        let fresh = || Operation {
            target: self.component.target.clone(),
            action: self.action,
            impact: self.impact,
            until: self.view.cluster_view.context.now,
            revision: None,
            runs: 0,
            back_to: self.last.and_then(|last| last.back_to),
            failure: None,
            named: BTreeSet::new(),
            stale_renders: self.last.map_or(0, |last| last.stale_renders),
        };
        let until = self.view.cluster_view.context.now + self.component.timeout * 2;
        let mut operation = Operation {
            until,
            ..self.present().cloned().unwrap_or_else(fresh)
        };
        operation.named.extend(self.view.digests(&self.effects()));
        operation
    }

    /// The mark with this operation, listing everything that the operation may make.
    pub fn marked(&self, operation: Operation) -> ComponentMark {
        let old = self.view.mark;
        let component = self.component;
        let mut objects = self.kept();
        let earlier = old
            .iter()
            .flat_map(|old| &old.objects)
            .filter(|kept| !component.manifests().any(|it| it.id == kept.id));
        objects.extend(earlier.cloned());
        let is_applied = |object: &&LiveObject| {
            matches!(object.diff, DiffResult::Equal) || self.view.was_applied(object)
        };
        ComponentMark {
            format: MARK_FORMAT,
            site: self.view.cluster_view.cluster.site.clone(),
            namespace: component.namespace.clone(),
            has_release: component.release.is_some() || old.is_some_and(|old| old.has_release),
            objects,
            applied: self
                .view
                .plain()
                .filter(is_applied)
                .map(|object| self.view.digest(object))
                .collect(),
            after: component.after.clone(),
            hidden: old.map_or_else(|| self.unaccounted(), |old| old.hidden.clone()),
            settled: old.and_then(|old| old.settled.clone()),
            let_go: false,
            operation: Some(operation),
            had_secrets: self.view.live.redactor.has_secrets(),
            removing: old.map(|old| old.removing.clone()).unwrap_or_default(),
            crds: old.and_then(|old| old.crds.clone()),
        }
    }

    /// Without a mark, any live value that Git does not have may have come from an encrypted file.
    fn unaccounted(&self) -> BTreeSet<FieldPath> {
        if !self.view.live.redactor.has_secrets() {
            return BTreeSet::new();
        }
        let Some((live, wanted)) = self.view.release().zip(self.component.release.as_ref()) else {
            return BTreeSet::new();
        };
        Mismatch::between(&live.values, &wanted.values)
            .into_iter()
            .map(|mismatch| mismatch.path)
            .collect()
    }

    /// A namespace holds more than kedge knows of, so it is never listed for deletion.
    fn kept(&self) -> Vec<InventoryEntry> {
        let view = self.view;
        let kept = |object: &LiveObject, late| {
            let secret = match view.kept(&object.wanted.id) {
                _ if object.wanted.is_secret => Some(true),
                Some(earlier) => earlier.secret,
                None => matches!(object.diff, DiffResult::Missing).then_some(false),
            };
            InventoryEntry {
                id: object.wanted.id.clone(),
                late,
                secret,
            }
        };
        let early = view.live.early.iter().map(|object| kept(object, false));
        let late = view.live.late.iter().map(|object| kept(object, true));
        early
            .chain(late)
            .filter(|kept| !kept.id.is_namespace())
            .collect()
    }

    /// The mark of a component that has reached its target.
    pub fn settled(&self) -> ComponentMark {
        let prunables = self
            .view
            .live
            .prunables
            .iter()
            .map(|prunable| prunable.entry.clone());
        // Whatever an object held before, it now has Git's values.
        let kept = self.kept().into_iter().map(|kept| InventoryEntry {
            secret: kept.secret.or(Some(false)),
            ..kept
        });
        let mut mark = self.marked(self.operation());
        mark.hidden.extend(
            self.component
                .release
                .iter()
                .flat_map(|release| release.hidden.iter().cloned()),
        );
        let crds = &self.view.live.crds;
        if crds.unread.is_none() {
            mark.crds = crds.record.clone();
        }
        ComponentMark {
            objects: kept.chain(prunables).collect(),
            settled: Some(self.component.target.clone()),
            let_go: self.component.manage == Manage::Once,
            operation: None,
            ..mark
        }
    }
}
