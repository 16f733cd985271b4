// Writers that follow the published profile, on real nodes.
#include <csignal>

#include "client/profiles/profile_cache.h"
#include "client/publishing/publisher.h"
#include "services/shard/cache_store.h"
#include "services/shard/publications.h"
#include "tests/support/cluster.h"

namespace kvtrie::test {
namespace {

class Publishing : public Cluster {
 protected:
  Publishing() { StartNode(); }

  static Publisher PublisherAt(const std::string& address) {
    return Must(Publisher::Open(address, {}, std::chrono::seconds(20)));
  }

  ProfileFile WithStep(float step, const std::string& checkpoint = ToyModel::kCheckpoint) {
    model.SetTensor<float>("high.step", {1}, {step});
    return Must(ParseProfile(SafetensorsOf(model.tensors(), checkpoint)));
  }

  // The profile that the frames of a new prompt name. Zeros stand for none.
  Digest ProfileOfAPut(Client& writer, const std::string& address) {
    const std::vector<Token> tokens = ToyModel::Text(++seed_, 48);
    Put(writer, tokens);
    Digest named{};
    const auto note = [&named](const std::vector<CaughtFrame>& frames) {
      named = Must(OpenFrame(frames.front().bytes)).header.profile;
    };
    ExpectHit(*Connect(Following(address), {.fetched = note}), tokens, 48);
    return named;
  }

  ClientOptions Following(const std::string& address) {
    ClientOptions options = Options(Quality::kHigh);
    options.address = address;
    options.profile.clear();
    return options;
  }

  void AwaitProfile(Client& writer, const Digest& hash) {
    const double before = changes_;
    ASSERT_TRUE(Eventually([&] { return (changes_ = CounterValue(writer, kChanges)) > before; }));
    EXPECT_TRUE(Eventually([&] { return ProfileOfAPut(writer, settings.listen) == hash; }));
    changes_ = CounterValue(writer, kChanges);
  }

 private:
  static constexpr const char* kChanges = "kvtrie_client_profile_changes_total";
  uint32_t seed_ = 0;
  double changes_ = 0;
};

TEST_F(Publishing, ARunningWriterFollowsPublicationsAndRollbacks) {
  const auto writer = Must(Client::Connect(Following(settings.listen)));
  EXPECT_EQ(ProfileOfAPut(*writer, settings.listen), Digest());
  EXPECT_THAT(Log(), testing::HasSubstr("KV is stored exactly, because no profile is published"));

  Publisher publisher = PublisherAt(settings.listen);
  const ProfileFile first = WithStep(0.1F);
  const ProfileFile second = WithStep(0.07F);
  const v1::Publication earlier = Must(publisher.Publish(first));
  AwaitProfile(*writer, first.profile->hash());
  const v1::Publication later = Must(publisher.Publish(second));
  AwaitProfile(*writer, second.profile->hash());
  Must(publisher.RollBack(later));
  AwaitProfile(*writer, first.profile->hash());
  Must(publisher.RollBack(earlier));
  AwaitProfile(*writer, Digest());
}

TEST_F(Publishing, AWritersFirstPutUsesWhatWasPublishedBeforeARestart) {
  const ProfileFile file = WithStep(0.1F);
  Must(PublisherAt(settings.listen).Publish(file));
  Must(PublisherAt(settings.listen).Publish(WithStep(0.07F, "another")));
  StopNode();
  StartNode();
  EXPECT_EQ(ProfileOfAPut(*Must(Client::Connect(Following(settings.listen))), settings.listen), file.profile->hash());
}

TEST_F(Publishing, AWriterKeepsItsProfileIfTheNextDoesNotFit) {
  const ProfileFile fitting = WithStep(0.1F);
  Must(PublisherAt(settings.listen).Publish(fitting));
  const auto writer = Must(Client::Connect(Following(settings.listen)));
  EXPECT_EQ(ProfileOfAPut(*writer, settings.listen), fitting.profile->hash());
  model.SetTensor<float>("rope_gains", {4}, {2, 2, 2, 2});
  Must(PublisherAt(settings.listen).Publish(WithStep(0.1F)));
  EXPECT_TRUE(Eventually([&] { return Log().find("other RoPE settings") != std::string::npos; }));
  EXPECT_EQ(ProfileOfAPut(*writer, settings.listen), fitting.profile->hash());
}

TEST_F(Publishing, ANodeThatWasAwayLearnsOfAProfileAndFetchesIt) {
  Start(3);
  Stop(2, SIGKILL);
  const ProfileFile file = WithStep(0.1F);
  Must(PublisherAt(addresses[0]).Publish(file));
  Launch(2);
  RpcLoop loop;
  Channel last(Must(ParseAddress(addresses[2])), loop);
  ProfileCache cache({}, {});
  EXPECT_TRUE(Eventually([&] { return cache.Get(file.profile->hash(), last, Soon(), {}).ok(); }));
  EXPECT_EQ(Tell<v1::ListProfilesResponse>(2, v1::ListProfilesRequest()).publications().publications_size(), 1);
}

TEST_F(Publishing, ADropOfTheWholeTenantTakesItsPublications) {
  Publisher publisher = PublisherAt(settings.listen);
  v1::Tombstone drop;
  drop.set_tenant(Must(publisher.Publish(WithStep(0.1F))).tenant());
  node->store().Drop(drop);
  EXPECT_THAT(Must(publisher.List()), testing::IsEmpty());
}

v1::Publications Published(const std::string& checkpoint, uint64_t time, bool rolled_back = false) {
  v1::Publications all;
  v1::Publication& one = *all.add_publications();
  one.set_tenant("a");
  one.set_checkpoint(checkpoint);
  one.set_profile(std::string(sizeof(Digest), static_cast<char>(time)));
  one.set_unix_microseconds(time);
  one.set_rolled_back(rolled_back);
  return all;
}

TEST(Publications, TheOrderOfMergingDoesNotMatterAndOnlyTheNewestStay) {
  const std::vector<v1::Publications> news = {Published("x", 1), Published("x", 2), Published("x", 3),
                                              Published("x", 4), Published("y", 5), Published("y", 5, true)};
  Publications forwards;
  Publications backwards;
  for (size_t index = 0; index < news.size(); ++index) {
    forwards.Merge(news[index], {});
    backwards.Merge(news[news.size() - 1 - index], {});
  }
  EXPECT_EQ(forwards.fingerprint(), backwards.fingerprint());
  EXPECT_EQ(forwards.Standing().size(), Publications::kMostStanding);
  EXPECT_EQ(forwards.Of("a", "x").publications(0).unix_microseconds(), 4);
  EXPECT_TRUE(backwards.Of("a", "y").publications(0).rolled_back());
  EXPECT_EQ(forwards.Of("b").publications_size(), 0);
}

TEST(Publications, ATenantHasALimitOfCheckpoints) {
  Publications all;
  for (size_t index = 0; index < Publications::kMostCheckpoints; ++index) all.Merge(Published(Concat(index), 1), {});
  Must(all.Check(Published("0", 2).publications(0)));
  EXPECT_TRUE(Fails(all.Check(Published("new", 2).publications(0)), Code::kInvalidArgument, "64 checkpoints"));
}

}  // namespace
}  // namespace kvtrie::test
