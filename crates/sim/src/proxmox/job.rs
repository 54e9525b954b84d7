//! A job is a series of timed steps, any of which may fail long after the API said 200.

use std::sync::Arc;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::storage::Storage;
use super::{Event, Proxmox};

/// On the command line, each goes by Proxmox's name for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub enum TaskKind {
    #[value(name = "qmclone")]
    Clone,
    #[value(name = "qmcreate")]
    Create,
    #[value(name = "qmconfig")]
    Config,
    Resize,
    #[value(name = "qmtemplate")]
    Template,
    #[value(name = "qmdestroy")]
    Destroy,
    #[value(name = "qmstart")]
    Start,
    #[value(name = "qmstop")]
    Stop,
    #[value(name = "qmshutdown")]
    Shutdown,
    #[value(name = "qmreboot")]
    Reboot,
    #[value(name = "qmigrate")]
    Migrate,
    #[value(name = "migrateall")]
    MigrateAll,
    #[value(name = "qmmove")]
    MoveDisk,
    #[value(name = "qmpause")]
    Pause,
    #[value(name = "qmresume")]
    Resume,
    #[value(name = "vzdump")]
    Backup,
    #[value(name = "qmrestore")]
    Restore,
    #[value(name = "qmsnapshot")]
    Snapshot,
    #[value(name = "qmrollback")]
    Rollback,
    #[value(name = "qmdelsnapshot")]
    DeleteSnapshot,
    #[value(name = "imgcopy")]
    Upload,
    #[value(name = "imgdel")]
    DeleteVolume,
    #[value(name = "hastart")]
    HaStart,
    #[value(name = "hastop")]
    HaStop,
    #[value(name = "hamigrate")]
    HaMigrate,
    Download,
    #[value(name = "cephcreatepool")]
    CephPool,
    #[value(name = "reloadnetworkall")]
    ReloadAll,
}

type Action = Box<dyn Fn(&mut Proxmox) -> Result<(), String> + Send + Sync>;

pub struct Step {
    pub seconds: u32,
    /// Held for as long as the step takes.
    pub lock: Option<Arc<Storage>>,
    pub action: Action,
}

pub struct Job {
    pub kind: TaskKind,
    pub vmid: u32,
    pub id: String,
    pub steps: Vec<Step>,
    pub undo: Option<Event>,
}

impl TaskKind {
    pub fn takes_config_lock(self) -> bool {
        !matches!(self, Self::HaStart | Self::HaStop | Self::HaMigrate)
    }

    pub fn name(self) -> String {
        self.to_possible_value()
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }
}

impl Job {
    /// `vmid` is 0 for a job on no VM.
    pub fn new(kind: TaskKind, vmid: u32) -> Self {
        Self {
            kind,
            vmid,
            id: if vmid == 0 {
                String::new()
            } else {
                vmid.to_string()
            },
            steps: Vec::new(),
            undo: None,
        }
    }

    pub fn with_id(self, id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            ..self
        }
    }

    /// `action` happens once `seconds` have passed.
    pub fn then(
        self,
        seconds: u32,
        action: impl Fn(&mut Proxmox) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.then_locking(None, seconds, action)
    }

    pub fn then_locking(
        mut self,
        lock: Option<Arc<Storage>>,
        seconds: u32,
        action: impl Fn(&mut Proxmox) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.steps.push(Step {
            seconds,
            lock,
            action: Box::new(action),
        });
        self
    }

    /// Cleans up after an ordinary failure in any step but the first. A killed worker never gets to it.
    pub fn or_undo(self, undo: impl Fn(&mut Proxmox) + Send + Sync + 'static) -> Self {
        Self {
            undo: Some(Arc::new(undo)),
            ..self
        }
    }
}
