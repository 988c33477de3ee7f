// The Go SDK as a benchmark peer. Arguments: concurrency, handler milliseconds.
//
// It has no processor, so one loop asks for as many messages as there are free slots and
// starts a goroutine for each.
package main

import (
	"context"
	"log"
	"os"
	"strconv"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx := context.Background()
	concurrency := must(strconv.Atoi(os.Args[1]))
	work := must(time.ParseDuration(os.Args[2] + "ms"))
	client := must(azservicebus.NewClientFromConnectionString(os.Getenv("SERVICEBUS_CONNECTION_STRING"), nil))
	receiver := must(client.NewReceiverForQueue("bench", nil))

	finished := make(chan struct{}, concurrency)
	for free := concurrency; ; {
		for free == 0 || len(finished) > 0 {
			<-finished
			free++
		}
		for _, message := range must(receiver.ReceiveMessages(ctx, free, nil)) {
			free--
			go func() {
				time.Sleep(work)
				if err := receiver.CompleteMessage(ctx, message, nil); err != nil {
					log.Fatal(err)
				}
				finished <- struct{}{}
			}()
		}
	}
}
