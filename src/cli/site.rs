//! The site on disk, and the state that the one-off commands keep for it.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use super::{Global, output};
use crate::clients::Sockets;
use crate::clock::Clock;
use crate::daemon::lease;
use crate::journal::{DiskJournal, MemoryJournal};
use crate::model::{Desired, digest};
use crate::problem::{Problem, Problems};
use crate::reconcile::Context;
use crate::{source, spec};

#[derive(Args)]
pub struct StateDir {
    /// Where `apply` keeps its history and etcd snapshots [default: under ~/.local/state/kedge]
    #[arg(long, value_name = "DIR", env = "KEDGE_STATE_DIR")]
    state_dir: Option<PathBuf>,
}

pub fn load(global: &Global) -> Result<Desired, Problems> {
    let desired = spec::load(&source::working_tree(&global.directory)?, &source::find_keys()?)?;
    desired.warnings.iter().for_each(output::warning);
    Ok(desired)
}

impl StateDir {
    pub fn of(&self, desired: &Desired) -> Result<PathBuf, Problem> {
        let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let home = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let usual =
            home.map(|home| home.join("kedge").join(format!("{}-{}", desired.site, digest(lease::names(desired)))));
        self.state_dir
            .clone()
            .or(usual)
            .ok_or_else(|| Problem::new("there is no home directory").hint("give --state-dir"))
    }

    /// Knows what `apply` remembers, if that can be read, and stores nothing.
    pub fn preview(&self, desired: &Desired) -> Arc<Context> {
        let context = stateless();
        let kept =
            self.of(desired).ok().filter(|dir| DiskJournal::is_in(dir)).and_then(|dir| DiskJournal::consult(&dir).ok());
        kept.iter().for_each(|kept| context.journal.copy_from(kept, desired));
        context
    }
}

pub fn stateless() -> Arc<Context> {
    let memory = Arc::new(MemoryJournal::default());
    Context::new(Arc::new(Sockets), Clock::System, memory.clone(), memory, Arc::new(()))
}
