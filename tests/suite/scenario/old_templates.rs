//! kedge removes the templates that it has long stopped using.

use kedge_model::FindingKind;
use kedge_sim::{Fault, Pve, Settings};

use super::Lab;
use super::crashes::survives_every_kill;
use super::hosts::{bare, templates};
use super::lab::{CLUSTER, MINUTE, assert_finds, destructive};

impl Lab {
    pub fn template_names(&self) -> Vec<String> {
        let world = self.world();
        let names = templates(&world)
            .into_iter()
            .map(|vm| vm.config["name"].clone());
        names.collect()
    }

    fn images(&self) -> usize {
        let path = "/nodes/pve1/storage/local/content";
        let files = self.sim.as_root("GET", path, &[("content", "import")]);
        files.unwrap().as_array().unwrap().len()
    }
}

/// Its template is of Talos 1.14.3, and Git's version changes no node.
async fn built(pve: Pve) -> Lab {
    let mut lab = Lab::with_nodes(bare(pve), 1).build().await;
    lab.policy("upgrades: external");
    assert_eq!(lab.images(), 1);
    lab
}

#[tokio::test(start_paused = true)]
async fn a_template_and_its_image_go_once_they_are_two_versions_old() {
    for pve in [Pve::V8, Pve::V9] {
        let mut lab = built(pve).await;
        lab.write("talos/version", "v1.14.4");
        lab.converge().await;
        assert_eq!((lab.template_names().len(), lab.images()), (1, 1));

        lab.write("talos/version", "v1.14.5");
        survives_every_kill(lab.freezer()().thaw()).await;
        lab.converge().await;
        assert_eq!((lab.template_names().len(), lab.images()), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_template_that_is_used_or_that_a_person_has_changed_stays() {
    let mut built = built(Pve::V9).await;
    let name = built.template_names().remove(0);
    let (vmid, template) = built.named(&name);
    let notes = format!("Keep this!\n{}", template.config["description"]);
    let frozen = built.freezer()();
    let uses: [&dyn Fn(&mut Lab); 6] = [
        &|lab| lab.root_on_vm(&name, "POST", "/clone", &[("newid", "700")]),
        &|lab| lab.root_on_vm(&name, "PUT", "/config", &[("memory", "4096")]),
        &|lab| lab.root_on_vm(&name, "PUT", "/config", &[("tags", "mine")]),
        &|lab| lab.root_on_vm(&name, "PUT", "/config", &[("description", &notes)]),
        &|lab| lab.root_on_vm(&name, "PUT", "/config", &[("delete", "description")]),
        &|lab| {
            lab.change(
                CLUSTER,
                "  cores: 2\n",
                &format!("  cores: 2\n  template: {vmid}\n"),
            )
        },
    ];
    for (number, make_use) in uses.iter().enumerate() {
        let mut lab = frozen.thaw();
        make_use(&mut lab);
        tokio::time::sleep(MINUTE).await;
        lab.write("talos/version", "v1.14.5");
        lab.converge().await;
        assert_eq!(
            (lab.template_names().len(), lab.images()),
            (1, 1),
            "use {number}"
        );
    }

    let mut lab = frozen.thaw();
    lab.inject(Fault::RevokePrivilege {
        privilege: "Datastore.Allocate".into(),
    });
    lab.write("talos/version", "v1.14.5");
    lab.converge().await;
    assert_finds(
        &lab.plan().await,
        FindingKind::Notice,
        &["lacks Datastore.Allocate"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_cloud_images_template_goes_once_two_later_ones_of_its_kind_have_come() {
    let mut lab = Lab::without_cluster(Settings::default());
    let mut counts = Vec::new();
    for image in ["debian-11", "ubuntu-24", "debian-12", "debian-13"] {
        let (url, sum) = lab.sim.cloud_image(&format!("{image}.qcow2"));
        lab.share(&format!("vms: {{{image}: {{host: pve1, storage: ceph, image: {{url: '{url}', checksum: {sum}}}}}}}"));
        lab.converge_with(destructive()).await;
        tokio::time::sleep(MINUTE).await;
        counts.push(lab.images());
    }
    assert_eq!(counts, [1, 2, 3, 3]);
    assert!(
        lab.template_names()
            .iter()
            .all(|name| !name.starts_with("debian-11"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_template_is_finished_even_if_no_vm_needs_it_any_more() {
    let mut lab = built(Pve::V9).await.watched().await;
    lab.write("talos/version", "v1.14.4");
    let vms = lab.world().vms.len();
    lab.add_node(kedge_model::Role::Worker, 1);
    while lab.world().vms.len() == vms {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    lab.kill();
    lab.remove_node("demo-w1");
    tokio::time::sleep(MINUTE).await;
    assert_eq!(lab.template_names().len(), 1);
    lab.converge().await;
    assert_eq!(lab.template_names().len(), 2);
}
