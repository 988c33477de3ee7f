//! Cancelling the chosen scheduled messages, which needs no lock.

use std::pin::pin;

use futures::TryStreamExt;
use futures::future::join_all;
use servicebus_processor::{Error, ErrorKind, ReceivedMessage, Sender};
use tokio_util::sync::CancellationToken;

use super::BulkJob;
use super::save::SaveFile;
use super::survey::{Survey, number};
use super::tally::{LeftBehind, Tally};
use crate::output::due_time;
use crate::target::explained;

/// It peeks again, since some may have come due while the user was being asked.
pub async fn run(
    job: &BulkJob,
    sender: &Sender,
    survey: &Survey,
    save: Option<&SaveFile>,
    tally: &Tally,
    interrupted: &CancellationToken,
) {
    let cancelling = async {
        let (mut pages, mut unseen) = (pin!(survey.extent.pages(&job.receiver)), survey.count());
        while unseen > 0 {
            let Some(page) = interrupted.run_until_cancelled(pages.try_next()).await else {
                return Ok(());
            };
            let Some(mut page) = page? else {
                break;
            };
            page.retain(|it| survey.chosen.contains(number(it)) && due_time(it).is_some());
            unseen -= page.len().min(unseen);
            if let Some(save) = save {
                save.append(&page).await?;
            }
            let numbers: Vec<i64> = page.iter().map(ReceivedMessage::sequence_number).collect();
            cancel(sender, &numbers, tally).await.map_err(|error| {
                format!("cannot cancel in {}: {}", sender.entity(), explained(&error))
            })?;
        }
        tally.leave(LeftBehind::NoLongerScheduled, unseen);
        Ok(())
    };
    if let Err(fault) = cancelling.await {
        tally.fail(fault);
    }
}

/// One message that has come due may fail the whole request, so then each is tried alone.
async fn cancel(sender: &Sender, numbers: &[i64], tally: &Tally) -> Result<(), Error> {
    let is_gone = |error: &Error| error.kind() == ErrorKind::MessageNotFound;
    match sender.cancel_all_scheduled(numbers).await {
        Err(error) if is_gone(&error) => {}
        result => return result.map(|()| tally.advance(numbers.len())),
    }
    let mut outcome = Ok(());
    for result in join_all(numbers.iter().map(|number| sender.cancel_scheduled(*number))).await {
        match result {
            Ok(()) => tally.advance(1),
            Err(error) if is_gone(&error) => tally.leave(LeftBehind::NoLongerScheduled, 1),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}
