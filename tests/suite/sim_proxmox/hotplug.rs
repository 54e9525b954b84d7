//! Changing the NICs of a running VM.

use kedge_sim::Fault;

use super::rig::{Rig, pass};

async fn running() -> (Rig, String) {
    let rig = Rig::new();
    rig.boot(101, "pve1").await;
    let nic = rig.vm(101).config["net0"].clone();
    (rig, nic)
}

fn is_reachable(rig: &Rig) -> bool {
    rig.sim.dial(([127, 1, 1, 101], 50000).into(), None).is_ok()
}

#[tokio::test(start_paused = true)]
async fn a_nic_is_unplugged_before_its_successor_is_refused() {
    let (rig, nic) = running().await;
    rig.set(101, &[("net0", &format!("{nic},mtu=8950"))])
        .await
        .fails(400, "hotplug problem - netdev net0: MTU '8950'");
    let vm = rig.vm(101);
    assert!(vm.config["net0"] == nic && vm.pending.contains_key("net0"));
    assert_eq!(
        (vm.lost_nics, is_reachable(&rig)),
        (vec!["net0".to_owned()], false)
    );
    rig.set(101, &[("revert", "net0")]).await.data();
    rig.inject(Fault::Clear);
    assert!(!is_reachable(&rig));
    rig.run("POST", 101, "status/reboot", &[]).await;
    pass(60).await;
    assert!(is_reachable(&rig));
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_ignores_ejects_keeps_its_nic_and_the_change_stays_pending() {
    let (rig, nic) = running().await;
    rig.inject(Fault::EjectsIgnored {
        vmid: 101,
        seconds: Some(60),
    });
    let queued = format!("{nic},queues=2");
    rig.set(101, &[("net0", &queued)])
        .await
        .fails(400, "still busy in guest?");
    assert!(rig.vm(101).pending.contains_key("net0") && is_reachable(&rig));
    pass(60).await;
    rig.set(101, &[("net0", &queued)]).await.data();
    assert!(rig.vm(101).config["net0"] == queued && is_reachable(&rig));
}

#[tokio::test(start_paused = true)]
async fn without_hotplug_only_changes_on_the_hosts_side_are_made_at_once() {
    let (rig, nic) = running().await;
    rig.set(101, &[("hotplug", "0"), ("net0", &format!("{nic},tag=7"))])
        .await
        .data();
    assert!(rig.vm(101).pending.is_empty());
    rig.set(101, &[("net0", &format!("{nic},mtu=8950"))])
        .await
        .data();
    assert!(rig.vm(101).pending.contains_key("net0") && is_reachable(&rig));
}

#[tokio::test(start_paused = true)]
async fn a_vnet_has_its_zones_mtu_once_the_host_has_reloaded() {
    let (rig, _) = running().await;
    rig.as_root(
        "POST",
        "/cluster/sdn/zones",
        &[("zone", "wide"), ("type", "vxlan"), ("peers", "192.0.2.1")],
    )
    .await;
    rig.as_root(
        "POST",
        "/cluster/sdn/vnets",
        &[("vnet", "apps"), ("zone", "wide"), ("tag", "7")],
    )
    .await;
    rig.as_root("PUT", "/cluster/sdn", &[]).await;
    pass(10).await;
    rig.as_root("PUT", "/cluster/sdn/zones/wide", &[("mtu", "8950")])
        .await;
    rig.as_root("PUT", "/cluster/sdn", &[]).await;
    let jumbo = [("net1", "virtio,bridge=apps,mtu=8950")];
    rig.set(101, &jumbo).await.fails(400, "bridge MTU '1450'");
    pass(10).await;
    rig.set(101, &jumbo).await.data();
}
