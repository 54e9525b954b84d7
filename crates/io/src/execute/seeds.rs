//! Writing a seed's ISO, which is only ever in memory here, and deleting it.

use std::io::Cursor;

use hadris_iso::joliet::JolietLevel;
use hadris_iso::read::PathSeparator;
use hadris_iso::write::options::{CreationFeatures, IsoFormatOptions};
use hadris_iso::write::{InputEntry, InputTree, IsoImageWriter};
use secrecy::ExposeSecret;

use super::{OnProxmox, StepResult};
use kedge_base::problem::Problem;
use kedge_model::{Seed, VmAt};

const SECTOR: usize = 2048;
/// For the descriptors, the directories and each file's last sector.
const OVERHEAD: usize = 48 * SECTOR;

impl OnProxmox<'_> {
    pub(super) async fn upload_seed(&self, host: &str, seed: &Seed) -> StepResult {
        let (storage, file) = seed
            .volume
            .split_once(":iso/")
            .expect("it is a seed's volume");
        if seed.is_passing {
            let path = format!("/storage/{storage}");
            self.client.require(&path, "Datastore.Allocate").await?;
        }
        Ok(self
            .client
            .upload_iso(host, storage, file, &iso(seed)?)
            .await?)
    }

    pub(super) async fn delete_seed(
        &self,
        host: &str,
        volume: &str,
        owner: Option<&VmAt>,
    ) -> StepResult {
        if let Some(vm) = owner {
            self.recheck_config(vm).await?;
        }
        Ok(self.client.delete_file(host, volume).await?)
    }
}

fn iso(seed: &Seed) -> Result<Vec<u8>, Problem> {
    let files = seed
        .files
        .iter()
        .map(|(name, text)| (*name, text.expose_secret()));
    let bytes: usize = files.clone().map(|(_, text)| text.len()).sum();
    let tree = InputTree {
        path_separator: PathSeparator::ForwardSlash,
        entries: files
            .map(|(name, text)| InputEntry::file(name, text))
            .collect(),
    };
    let options = IsoFormatOptions {
        volume_name: "CIDATA".into(),
        sector_size: SECTOR,
        path_separator: PathSeparator::ForwardSlash,
        features: CreationFeatures {
            joliet: Some(JolietLevel::Level3),
            ..CreationFeatures::rock_ridge()
        },
        system_id: None,
        volume_set_id: None,
        publisher_id: None,
        preparer_id: None,
        application_id: None,
        strict_charset: false,
    };
    let mut image = Cursor::new(vec![0; bytes.next_multiple_of(SECTOR) + OVERHEAD]);
    IsoImageWriter::create(&mut image, tree, options)
        .map_err(|error| Problem::new(format!("cannot build the ISO: {error}")))?;
    Ok(image.into_inner())
}
