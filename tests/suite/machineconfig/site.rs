//! What a site's files tell the renderer.

use kedge_model::Role;
use kedge_sim::{Settings, Simulator};
use kedge_sys::clock::Clock;

use crate::scenario::examples::on_loopback;
use crate::support::configs::document;
use crate::support::secrets::Vault;

#[test]
fn a_vip_keeps_dhcp_on_only_without_cloud_init_or_a_kernel_address() {
    let keys = Vault::new().keys;
    let simulator = Simulator::new(Settings::default(), Clock::System);
    let dhcp = |vm: &str, argument: &str| {
        let mut files = on_loopback("pools", &simulator, &keys);
        let cluster = files.get_mut("clusters/lab.yaml").unwrap();
        let arguments = format!("customization:\n      extraKernelArgs: ['{argument}']");
        *cluster = cluster
            .replace("contract: v1.14", "contract: v1.11")
            .replace("customization:", &arguments)
            .replace("vm: {storage:", &format!("vm: {{{vm} storage:"));
        let site = tempfile::tempdir().unwrap();
        kedge::source::create_files(site.path(), &files).unwrap();
        let tree = kedge::source::working_tree(site.path()).unwrap();
        let desired = kedge_spec::load(&tree, &keys).unwrap();
        let mut nodes = desired.clusters["lab"].nodes.iter();
        let node = nodes.find(|node| node.role == Role::ControlPlane).unwrap();
        let link = document(&node.config, "")["machine"]["network"]["interfaces"][0].take();
        assert!(link["vip"].is_object(), "{link}");
        link["dhcp"].as_bool()
    };
    assert_eq!(dhcp("", "quiet"), None);
    assert_eq!(dhcp("cloudInit: false,", "quiet"), Some(true));
    assert_eq!(dhcp("cloudInit: false,", "ip=eth0:dhcp"), None);
}
