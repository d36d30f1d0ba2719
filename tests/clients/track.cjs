// One visit, sent by a tracker's library. Takes its vendor, the server's URL and a key.
const [vendor, host, writeKey] = process.argv.slice(2);
const anonymousId = `visitor-${vendor}-node`;
const userId = `${vendor}-node`;
const order = { order_id: "o1", products: [{ product_id: "tea", price: 4.5, quantity: 2 }] };

const clients = {
  segment: () => new (require("@segment/analytics-node").Analytics)({ writeKey, host, flushAt: 1 }),
  rudderstack: () => new (require("@rudderstack/rudder-sdk-node"))(writeKey, { dataPlaneUrl: host, flushAt: 1 }),
};
const client = clients[vendor]();
const sendMessage = (call, message) =>
  new Promise((resolve, reject) => client[call](message, (error) => (error ? reject(error) : resolve())));

(async () => {
  await sendMessage("page", { anonymousId, name: "Home" });
  await sendMessage("track", { anonymousId, event: "Product Viewed", properties: { product_id: "tea" } });
  await sendMessage("identify", { anonymousId, userId, traits: { email: "ann@example.com" } });
  await sendMessage("alias", { previousId: anonymousId, userId });
  await sendMessage("track", { userId, event: "Order Completed", properties: order });
})();
