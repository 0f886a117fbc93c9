apiVersion: v2
name: guildry
description: Durable teams of AI agents from one manifest
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.29.0-0"
keywords: [agents, llm, nats, operator]
