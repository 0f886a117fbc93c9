apiVersion: guildry.dev/v1alpha1
kind: Guild
metadata: {name: shop}
spec:
  entry: order.new
  exit: [order.done]
  dependency_map:
    prices: {class_name: shop.PriceList, properties: {prices: {tea: 3}}}
  agents:
    - {name: pricer, class_name: shop.Pricer}
---
apiVersion: guildry.dev/v1alpha1
kind: Agent
metadata: {name: till}
spec: {guild: shop, class_name: shop.Till, properties: {currency: CHF}}
