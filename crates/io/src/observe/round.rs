//! Reads that every worker of a Proxmox needs, made once for all those that look at the same moment.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use super::estate::{self, Strangers};
use crate::clients::proxmox::Proxmox;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::{Desired, Estate, HaManager, Storage};

/// Only for looks at one commit, none of which follows a step that ended after the round began.
#[derive(Default)]
pub struct Round(Mutex<BTreeMap<String, Arc<Answers>>>);

#[derive(Default)]
struct Answers {
    estate: OnceCell<Result<Estate, Problem>>,
    room: OnceCell<Result<Room, Problem>>,
}

/// Each host's memory in MiB, the storages, and what the HA manager is about.
type Room = ((BTreeMap<String, u64>, BTreeMap<String, Storage>), HaManager);

/// One Proxmox, as it is read in one round.
pub struct View {
    pub(super) client: Arc<Proxmox>,
    strangers: Arc<Strangers>,
    answers: Arc<Answers>,
}

impl Round {
    pub fn view(&self, name: &str, client: Arc<Proxmox>, strangers: Arc<Strangers>) -> View {
        let answers = self.0.lock().expect("no holder panics").entry(name.to_owned()).or_default().clone();
        View { client, strangers, answers }
    }
}

impl View {
    pub(super) async fn estate(
        &self,
        desired: &Desired,
        settings: &kedge_model::Proxmox,
        now: Time,
    ) -> Result<Estate, Problem> {
        let read = || estate::read(&self.client, desired, settings, &self.strangers, now);
        self.answers.estate.get_or_init(read).await.clone()
    }

    pub(super) async fn room(&self) -> Result<Room, Problem> {
        let read = async || Ok(futures::try_join!(self.client.capacities(), self.client.ha_manager())?);
        self.answers.room.get_or_init(read).await.clone()
    }
}
