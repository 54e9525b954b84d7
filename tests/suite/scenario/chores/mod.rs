//! Rebooting, replacing and repairing nodes.

mod reboot;
mod repair;
mod replace;

use std::sync::{Arc, Mutex};

use kedge::orders::Request;
use kedge_base::problem::Problem;
use kedge_model::Chore;

use super::Lab;
use super::crashes::after_each;
use super::lab::{MINUTE, vmid};

pub fn request(chore: Chore, nodes: &[&str]) -> Request {
    Request {
        chore,
        nodes: nodes.iter().map(ToString::to_string).collect(),
        cluster: None,
        is_agreed: true,
        is_urgent: false,
        cancels: false,
    }
}

impl Lab {
    pub fn ask(&self, request: &Request) -> Result<(), Problem> {
        self.daemon().process.state().order(request)
    }

    fn order(&self, chore: Chore, node: &str) {
        self.ask(&request(chore, &[node])).unwrap();
        if chore == Chore::Replace {
            self.witness().consent_to_replace(vmid(node));
        }
    }

    fn cancel(&self, chore: Chore, node: &str) {
        let cancels = true;
        self.ask(&Request {
            cancels,
            ..request(chore, &[node])
        })
        .unwrap();
    }

    pub async fn finish_orders(&self) {
        self.until(|lab| lab.status().in_sync && lab.full_status().orders.is_empty())
            .await;
    }

    /// Tells a VM from the one that replaces it.
    fn uuid(&self, node: &str) -> String {
        let vm = self.world().vms.remove(&vmid(node));
        vm.and_then(|mut vm| vm.config.remove("smbios1"))
            .unwrap_or_default()
    }

    #[track_caller]
    fn assert_all_in_service(&self) {
        for (name, node) in self.world().guests.nodes {
            let is_claimed = self.vm(&name).config["description"].contains("\"claim\"");
            let is_in_service = node.healthy && node.ready && !node.cordoned && !is_claimed;
            assert!(is_in_service, "{node:?}\n{}", self.transcript());
        }
    }
}

/// Kills the daemon before and after each write that follows from `begin`, and starts it again with
/// and without its state directory. `check` is told which.
pub async fn after_every_kill(mut lab: Lab, begin: impl Fn(&Lab), check: impl Fn(&Lab, bool)) {
    let (kills, freeze) = (Arc::new(Mutex::new(Vec::new())), lab.freezer());
    let seen = kills.clone();
    lab.tap = Some(Arc::new(move |write| {
        seen.lock().unwrap().push((write, freeze()))
    }));
    let mut lab = lab.watched().await;
    begin(&lab);
    lab.wait(MINUTE * 2).await;
    lab.finish_orders().await;
    check(&lab, true);
    lab.kill();
    let kills = std::mem::take(&mut *kills.lock().unwrap());
    assert!(kills.len() > 4);
    for (mut run, keeps_state) in after_each(&kills) {
        run.start();
        run.wait(MINUTE).await;
        run.finish_orders().await;
        run.kill();
        tokio::time::sleep(MINUTE).await;
        run.assert_all_in_service();
        check(&run, keeps_state);
    }
}
