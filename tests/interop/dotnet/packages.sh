# shellcheck shell=bash disable=SC2034
# The .NET compiler and runtime, from conda-forge.
dotnet_package=dotnet-sdk=10
# Azure.Messaging.ServiceBus 7.20.1 and what it needs, so that NuGet is not a further requirement.
# This npm package of Microsoft's holds them whole. Its later versions trim away what it doesn't use.
assemblies_package=@azure/mcp-linux-x64@0.5.8
assemblies=(
  Azure.Core Azure.Core.Amqp Azure.Messaging.ServiceBus Microsoft.Azure.Amqp
  Microsoft.Bcl.AsyncInterfaces Microsoft.Extensions.DependencyInjection.Abstractions
  Microsoft.Extensions.Logging.Abstractions System.ClientModel System.Memory.Data
)
