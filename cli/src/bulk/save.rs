//! The file of `--save`, which has each message on disk before anything happens to it.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use servicebus_cli::line;
use servicebus_processor::ReceivedMessage;
use tokio::sync::Mutex;

pub struct SaveFile {
    path: PathBuf,
    file: Arc<Mutex<File>>,
}

impl SaveFile {
    /// It appends, since the file may be all that is left of what an earlier run deleted.
    pub fn open(path: &Path) -> Result<Self, String> {
        let file = open(path).map_err(|error| cannot_save(path, &error))?;
        Ok(Self { path: path.to_owned(), file: Arc::new(Mutex::new(file)) })
    }

    pub async fn append(&self, messages: &[ReceivedMessage]) -> Result<(), String> {
        if messages.is_empty() {
            return Ok(());
        }
        let lines: String = messages.iter().map(|message| line::line(message) + "\n").collect();
        let mut file = Arc::clone(&self.file).lock_owned().await;
        let write = move || file.write_all(lines.as_bytes()).and_then(|()| file.sync_data());
        let written = tokio::task::spawn_blocking(write).await.unwrap_or_else(|it| Err(it.into()));
        written.map_err(|error| cannot_save(&self.path, &error))
    }
}

fn open(path: &Path) -> io::Result<File> {
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut options = File::options();
    // Messages may be confidential.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file = options.read(true).append(true).create(true).open(path)?;
    // A run that was killed may have left half a line, which must not spoil the next one.
    let mut last = [b'\n'];
    if file.metadata()?.len() > 0 {
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut last)?;
    }
    if last != [b'\n'] {
        file.write_all(b"\n")?;
    }
    // A new file survives a power cut only once its folder has been written too.
    #[cfg(unix)]
    if let Some(folder) = fs::canonicalize(path)?.parent() {
        File::open(folder)?.sync_all()?;
    }
    Ok(file)
}

fn cannot_save(path: &Path, error: &io::Error) -> String {
    format!("cannot save to {}: {error}", path.display())
}
