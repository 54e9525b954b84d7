//! Moving a VM to another host, and a disk to another storage.

use std::time::Duration;

use kedge_base::Backoff;
use kedge_base::problem::Problem;
use kedge_model::{Migration, VmAt};
use tokio::time::{Instant, sleep};

use super::{OnProxmox, StepResult, retry};

/// Two rounds of the HA manager, in which a request shows nowhere, and some more.
const QUEUED: Duration = Duration::from_secs(60);
const POLL: Backoff = Backoff::doubling(Duration::from_millis(200), Duration::from_secs(3));

impl OnProxmox<'_> {
    pub(super) async fn relocate(&self, migration: &Migration) -> StepResult {
        let Migration {
            vm,
            target,
            counted,
            spare_mib,
        } = migration;
        // Other clusters plan side by side, and may have chosen the same room.
        let (_arrival, arriving) = self.client.arrivals.add(target, vm.vmid);
        let guests = self.client.guests().await?;
        let newcomers = guests.iter().filter(|(vmid, listed)| {
            !counted.contains(vmid) && (listed.host == *target || arriving.contains(vmid))
        });
        if newcomers.map(|(_, it)| it.memory_mib).sum::<u64>() > *spare_mib {
            return Err(retry(format!("another VM has taken its room on {target}")));
        }
        let manager = self.client.ha_manager().await?;
        if manager.in_maintenance.contains(target) || manager.moving.contains(&vm.vmid) {
            return Err(retry("the HA manager has other plans by now"));
        }
        self.recheck(vm).await?;
        self.client.migrate(vm, target).await?;
        self.wait_until_moved(vm).await
    }

    /// Under HA, the task has only queued a request.
    async fn wait_until_moved(&self, vm: &VmAt) -> StepResult {
        let mut last_sign = Instant::now();
        let mut polls = 0;
        while last_sign.elapsed() < QUEUED {
            let guests = self.client.guests().await?;
            if guests.get(&vm.vmid).is_none_or(|it| it.host != vm.host) {
                return Ok(());
            }
            if self.client.ha_manager().await?.moving.contains(&vm.vmid) {
                last_sign = Instant::now();
            }
            sleep(POLL.delay(polls, vm.vmid)).await;
            polls += 1;
        }
        let problem = Problem::new("the HA manager has not moved it");
        let hint = format!("see its migration tasks on {}", vm.host);
        Err(problem.hint(hint).into())
    }

    pub(super) async fn move_disk(&self, vm: &VmAt, slot: &str, storage: &str) -> StepResult {
        self.recheck_config(vm).await?;
        Ok(self.client.move_disk(vm, slot, storage).await?)
    }
}
