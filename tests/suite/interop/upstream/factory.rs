//! The simulator's Image Factory against published ids.

use serde_json::Value;

use super::talos_data;
use crate::sim_proxmox::factory::post_schematic;
use crate::sim_proxmox::rig::Rig;

#[tokio::test]
#[ignore = "interop"]
async fn the_factory_gives_the_published_ids() {
    let vectors: Vec<Value> = serde_json::from_str(&talos_data("schematics.json")).unwrap();
    assert!(!vectors.is_empty());
    for vector in vectors {
        assert_eq!(
            vector["id"],
            post_schematic(&Rig::new().sim, vector["yaml"].as_str().unwrap())
                .await
                .unwrap()
        );
    }
}
