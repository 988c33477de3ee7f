//! Cancelling the chosen scheduled messages, which needs no lock.

use futures::future::join_all;
use servicebus_processor::{Error, ErrorKind, ReceivedMessage, Sender};

use super::outcome::LeftBehind;
use super::plan::Run;
use super::survey::{Survey, number};
use super::tally::Tally;
use crate::peek::due_time;
use crate::text::cannot;

/// It peeks again, since some may have come due while the user was being asked.
pub async fn run(run: &Run<'_>, survey: &Survey) -> Result<(), Error> {
    let Run { context, tally, .. } = *run;
    let sender = context.client.sender(&context.job.source);
    let (mut pages, mut unseen) = (survey.extent.pages(&context.receiver), survey.count());
    while unseen > 0 {
        let Some(page) = run.unless_ending(context.peek(&mut pages)).await else {
            return Ok(());
        };
        let Some(mut page) = page? else {
            break;
        };
        page.retain(|it| survey.chosen.contains(number(it)) && due_time(it).is_some());
        unseen -= page.len().min(unseen);
        for step in page.chunks(context.pace.step()) {
            if run.unless_ending(context.pace.wait(step.len())).await.is_none() {
                return Ok(());
            }
            context.save(step).await?;
            let numbers: Vec<i64> = step.iter().map(ReceivedMessage::sequence_number).collect();
            let cancelled = cancel(&sender, &numbers, tally).await;
            cancelled.map_err(|it| cannot(format_args!("cancel in {}", sender.entity()), &it))?;
        }
    }
    tally.leave(LeftBehind::NoLongerScheduled, unseen);
    Ok(())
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
