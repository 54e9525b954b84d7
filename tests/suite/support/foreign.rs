//! VMs and HA entries as a person makes them, by plain API calls.

use std::net::Ipv4Addr;
use std::time::Duration;

use kedge_sim::Simulator;

pub const NODES: [&str; 4] = ["kube-cp1", "kube-cp2", "kube-cp3", "kube-w1"];
pub const CSI_VOLUME: &str = "ceph:vm-9999-disk-0";

/// 1 is the gateway, 10 the VIP, and the nodes start at 11.
pub fn address(sim: &Simulator, last: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, sim.settings().network, 1, last as u8)
}

/// Until Proxmox takes it, as it does once the task before has ended.
async fn call(sim: &Simulator, line: &str) {
    let mut words = line.split(' ');
    let (method, path) = (words.next().unwrap(), words.next().unwrap());
    let parameters: Vec<_> = words.map(|word| word.split_once('=').unwrap()).collect();
    for attempt in 1.. {
        match sim.as_root(method, path, &parameters) {
            Ok(_) => return,
            Err(error) => assert!(attempt < 3000, "{line}: {error:?}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// They run, in maintenance mode. The worker has a data disk, and a volume that a CSI driver has
/// attached.
pub async fn make_vms(sim: &Simulator) {
    call(
        sim,
        "POST /nodes/pve4/qemu vmid=9999 name=csi-volumes scsi0=ceph:4",
    )
    .await;
    for (index, name) in NODES.into_iter().enumerate() {
        let (vmid, host) = (201 + index, format!("pve{}", index + 1));
        let (ip, gateway, vm) = (
            address(sim, 11 + index),
            address(sim, 1),
            format!("/nodes/{host}/qemu/{vmid}"),
        );
        let own = if name.ends_with("w1") {
            format!("memory=8192 scsi1=ceph:50,ssd=1 scsi2={CSI_VOLUME}")
        } else {
            "memory=4096".into()
        };
        call(
            sim,
            &format!(
                "POST /nodes/pve1/qemu/9100/clone newid={vmid} name={name} full=1 target={host}"
            ),
        )
        .await;
        let shared = format!(
            "cpu=host cores=4 tags=talos onboot=1 description=Mine ipconfig0=ip={ip}/24,gw={gateway}"
        );
        call(
            sim,
            &format!("PUT {vm}/config {shared} {own} net0=virtio,bridge=k8s5001,firewall=1"),
        )
        .await;
        call(sim, &format!("POST {vm}/status/start")).await;
        call(
            sim,
            &format!("POST /cluster/ha/resources sid=vm:{vmid} comment=Important"),
        )
        .await;
    }
    let rule = "POST /cluster/ha/rules rule=Keep_Apart type=resource-affinity affinity=negative comment=Quorum";
    call(sim, &format!("{rule} resources=vm:201,vm:202,vm:203")).await;
    call(sim, "POST /cluster/ha/rules rule=big-hosts type=node-affinity nodes=pve4:2,pve3 resources=vm:204").await;
}
