//! Where standard output leads, which decides when a message that was printed may be removed.

use std::io::{self, IsTerminal};

use crate::output::write_all;

#[derive(Clone, Copy, PartialEq)]
pub enum Sink {
    /// A terminal or the null device, which keep nothing. A closed output counts as the latter.
    Fleeting,
    /// A pipe, whose reader may go away and leave lines unread.
    #[cfg(target_os = "linux")]
    Pipe,
    /// A file, or anything else that has a line once it is written.
    Lasting,
}

impl Sink {
    pub fn of_stdout() -> Self {
        #[cfg(unix)]
        if let Ok(output) = rustix::fs::fstat(io::stdout()) {
            use rustix::fs::{FileType, stat};
            let is_null = || stat("/dev/null").is_ok_and(|null| null.st_rdev == output.st_rdev);
            match FileType::from_raw_mode(output.st_mode) {
                FileType::CharacterDevice if is_null() => return Self::Fleeting,
                #[cfg(target_os = "linux")]
                FileType::Fifo => {
                    // A pipe of one page is writable only when it is empty, which can be awaited.
                    let _ = rustix::pipe::fcntl_setpipe_size(io::stdout(), 1);
                    return Self::Pipe;
                }
                _ => {}
            }
        }
        if io::stdout().is_terminal() { Self::Fleeting } else { Self::Lasting }
    }

    /// Writes `lines`, and tells `arrived` how many more of them have, once or several times.
    pub fn deliver(
        self,
        lines: impl ExactSizeIterator<Item = String>,
        mut arrived: impl FnMut(usize),
    ) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if self == Self::Pipe {
            return pipe::deliver(lines, arrived);
        }
        let count = lines.len();
        write_all(lines).map(|()| arrived(count))
    }
}

#[cfg(target_os = "linux")]
mod pipe {
    use std::io::{self, Write};
    use std::mem::take;
    use std::time::{Duration, Instant};

    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use rustix::io::{ioctl_fionread, retry_on_intr};
    use rustix::pipe::PIPE_BUF;

    /// For how long lines that were taken may wait for those after them.
    const PATIENCE: Duration = Duration::from_millis(20);

    /// A reader such as `head` reads all that is in a pipe, and throws away what it does not want,
    /// so the pipe holds one line at a time. Those that a quick reader takes are told of together,
    /// so that their completions share a write to the broker.
    pub fn deliver(
        mut lines: impl Iterator<Item = String>,
        mut arrived: impl FnMut(usize),
    ) -> io::Result<()> {
        let (mut output, mut taken, due) = (io::stdout().lock(), 0, Instant::now() + PATIENCE);
        let result = lines.try_for_each(|line| {
            // The write itself may then wait for the reader.
            if line.len() > PIPE_BUF {
                arrived(take(&mut taken));
            }
            output.write_all(line.as_bytes()).and_then(|()| output.flush())?;
            if taken == 0 || !is_emptied(Some(due.saturating_duration_since(Instant::now())))? {
                arrived(take(&mut taken));
                wait_until_empty()?;
            }
            taken += 1;
            Ok(())
        });
        arrived(taken);
        result
    }

    fn wait_until_empty() -> io::Result<()> {
        let mut pause = Duration::from_micros(50);
        while !is_emptied(None)? {
            // The pipe could not be made small, so it has to be asked again.
            std::thread::sleep(pause);
            pause = Duration::from_millis(20).min(pause * 2);
        }
        Ok(())
    }

    /// Waits until the pipe has room. It fails if the reader has gone and left something unread.
    fn is_emptied(patience: Option<Duration>) -> io::Result<bool> {
        let (output, patience) =
            (io::stdout(), patience.and_then(|it| Timespec::try_from(it).ok()));
        let mut watched = [PollFd::new(&output, PollFlags::OUT)];
        retry_on_intr(|| poll(&mut watched, patience.as_ref()))?;
        let is_deserted = watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP);
        match ioctl_fionread(&output)? {
            1.. if is_deserted => Err(io::ErrorKind::BrokenPipe.into()),
            unread => Ok(unread == 0),
        }
    }
}
