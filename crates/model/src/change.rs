//! One difference between Git and live state, with its impact and what to do about it next.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Blocker, FindingKind, Layer, Object, Step, Wait};

/// The step to take now, or why there is none.
pub type Next = Result<Step, Wait>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Create,
    Update,
    Start,
    Configure,
    Bootstrap,
    Restore,
    Upgrade,
    /// One drain and reboot for everything that is due on a node.
    Roll,
    /// One that a person has asked for.
    Reboot,
    Replace,
    Remove,
    /// Deletes some of the objects of a component that stays.
    Prune,
    Snapshot,
    /// Gives back the free space in etcd's database.
    Defragment,
    /// Puts back a component's objects that were edited or deleted, or power-cycles a sick worker.
    Repair,
    /// Separates VMs that share a host against a rule.
    Separate,
    /// Says in a Node's labels where its VM runs.
    Label,
    /// Takes a VM off a host that is in maintenance, or back to it.
    Migrate,
    /// Shuts down a VM that cannot leave such a host.
    Stop,
    /// Moves a VM's disks to another storage.
    Move,
    /// Marks what someone else built as kedge's, or takes the marks off.
    Adopt,
    Release,
}

/// Names a change from the pass that first lists it to the one that finds it done.
pub type ChangeKey = (Object, Action);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Impact {
    Safe,
    Disruptive,
    Destructive,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Commit,
    Drift,
    Unknown,
}

#[derive(Debug, Clone)]
pub struct Change {
    pub object: Object,
    pub action: Action,
    pub fields: Vec<Field>,
    /// Private, so that no change is built without one and none is lowered.
    impact: Impact,
    pub cause: Cause,
    /// What a person must have agreed to, and the window must be open for. None once the change is
    /// under way.
    pub approval: Option<Approval>,
    /// The id of the approval that it has had, or will need. That approval lasts while the change
    /// does.
    pub covered_by: Option<String>,
    /// Goes through the cluster's one queue, rather than beside other changes.
    pub uses_queue: bool,
    /// For a node in a rollout.
    pub phase: Option<&'static str>,
    pub next: Next,
    /// Why a disruption budget refused its last step, which is tried again all the same.
    pub held_by_budget: Option<String>,
}

/// Secret values are redacted before they get here.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Approval {
    /// Changes with any part of what is being agreed to.
    pub id: String,
    /// Why this needs `approve` whatever the policy says.
    pub required_because: Option<String>,
    /// Fixes a node that is down already, so it does not wait for the window.
    pub skips_window: bool,
}

impl Change {
    /// It goes beside other changes, and needs no approval, until it is told otherwise.
    pub fn new(
        object: Object,
        action: Action,
        impact: Impact,
        fields: Vec<Field>,
        next: Next,
    ) -> Self {
        Self {
            object,
            action,
            fields,
            impact,
            cause: Cause::Unknown,
            approval: None,
            covered_by: None,
            uses_queue: false,
            held_by_budget: None,
            phase: None,
            next,
        }
    }

    pub fn safe(object: Object, action: Action, fields: Vec<Field>, next: Next) -> Self {
        Self::new(object, action, Impact::Safe, fields, next)
    }

    /// It interrupts something that runs. Without an approval to ask for, consent has been given
    /// already.
    pub fn disruptive(
        object: Object,
        action: Action,
        fields: Vec<Field>,
        next: Next,
        approval: Option<Approval>,
    ) -> Self {
        Self::new(object, action, Impact::Disruptive, fields, next)
            .with_approval(approval)
            .queued()
    }

    /// It loses data or a member.
    pub fn destructive(
        object: Object,
        action: Action,
        fields: Vec<Field>,
        next: Next,
        approval: Option<Approval>,
    ) -> Self {
        Self::new(object, action, Impact::Destructive, fields, next)
            .with_approval(approval)
            .queued()
    }

    pub fn impact(&self) -> Impact {
        self.impact
    }

    pub fn raise_impact(&mut self, at_least: Impact) {
        self.impact = self.impact.max(at_least);
    }

    pub fn queued(self) -> Self {
        Self {
            uses_queue: true,
            ..self
        }
    }

    pub fn with_approval(self, approval: Option<Approval>) -> Self {
        Self { approval, ..self }
    }

    pub fn covered_by(self, approval: &Approval) -> Self {
        Self {
            covered_by: Some(approval.id.clone()),
            ..self
        }
    }

    pub fn caused_by(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    pub fn in_phase(self, phase: &'static str) -> Self {
        Self {
            phase: Some(phase),
            ..self
        }
    }

    pub fn key(&self) -> ChangeKey {
        (self.object.clone(), self.action)
    }

    pub fn wait(&self) -> Option<&Wait> {
        self.next.as_ref().err()
    }

    /// None if it has a step to take.
    pub fn blocker(&self) -> Option<Blocker> {
        self.wait().map(Wait::blocker)
    }
}

impl Approval {
    pub fn new<T: AsRef<[u8]>>(agreed: impl IntoIterator<Item = T>) -> Self {
        Self {
            id: crate::digest(agreed),
            required_because: None,
            skips_window: false,
        }
    }

    pub fn required_because(self, reason: impl Into<String>) -> Self {
        Self {
            required_because: Some(reason.into()),
            ..self
        }
    }

    pub fn skipping_window(self) -> Self {
        Self {
            skips_window: true,
            ..self
        }
    }
}

impl Field {
    pub fn new(name: impl Into<String>, old: Option<impl ToString>, new: impl ToString) -> Self {
        Self {
            name: name.into(),
            old: old.map(|old| old.to_string()),
            new: Some(new.to_string()),
        }
    }

    pub fn added(name: impl Into<String>, new: impl ToString) -> Self {
        Self::new(name, None::<&str>, new)
    }

    pub fn removed(name: impl Into<String>, old: impl ToString) -> Self {
        Self {
            name: name.into(),
            old: Some(old.to_string()),
            new: None,
        }
    }
}

/// Shows a choice as the word that JSON has for it.
macro_rules! shown_as_in_json {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
shown_as_in_json!(Action, Impact, Cause, Blocker, FindingKind, Layer);
